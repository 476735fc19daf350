#include "common.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>

double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

bool dry() { return setting("STANDIN_DRY"); }

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void sleep_for(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

static std::atomic<long> counters[COUNTERS];

void count(Counter counter, long amount) { counters[counter] += amount; }

Stream& Stream::of(cudaStream_t handle) {
  static Stream* default_stream = new Stream;  // never deleted, since its thread outlives main()
  bool is_default = handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? *default_stream : *reinterpret_cast<Stream*>(handle);
}

void Stream::post(std::function<void()> job) {
  std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  if (posted_++ == 0) std::thread(&Stream::serve, this).detach();
  changed_.notify_all();
}

void Stream::post_short(std::function<void()> job) {
  if (idle()) {
    job();
  } else {
    post(std::move(job));
  }
}

void Stream::occupy(double seconds) {
  post([this, seconds, launched = now()] {
    // A kernel straight after another begins when that one was due to end, so that late wake-ups do not add up.
    bool back_to_back = done_ == done_after_occupation_;
    occupied_until_ = (back_to_back ? std::max(occupied_until_, launched) : now()) + seconds;
    done_after_occupation_ = done_ + 1;
    sleep_for(occupied_until_ - now());
  });
}

long Stream::mark() {
  std::lock_guard lock(mutex_);
  return posted_;
}

bool Stream::has_passed(long mark) {
  std::lock_guard lock(mutex_);
  return done_ >= mark;
}

void Stream::wait_for(long mark) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= mark; });
}

void Stream::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !jobs_.empty(); });
    auto job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    lock.lock();
    done_++;
    changed_.notify_all();
  }
}

// What standin.py and standin_kernels.py call.
extern "C" {
long standin_count(int counter) { return counters[counter]; }
void standin_drain(cudaStream_t stream) { Stream::of(stream).drain(); }
void standin_occupy(cudaStream_t stream, double seconds) { Stream::of(stream).occupy(seconds); }
}
