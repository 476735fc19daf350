// What the stand-ins for the CUDA runtime and for NCCL share: settings, counters and streams.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>

// The number in the environment variable `name`. README.md lists the settings.
double setting(const char* name, double otherwise = 0);

// In a dry run, kernels do nothing, so a large copy or message moves only its first bytes.
bool dry();
constexpr size_t DRY_BYTES = 16384;

double now();  // seconds
void sleep_for(double seconds);

// Counts an event for `standin.counts()`, which has the same names in the same order.
enum Counter { SYNCS, LAUNCHES, BYTES_TO_DEVICE, DEVICE_COPIES, OPENED, ABORTED, CLOSED, SENDS, COUNTERS };
void count(Counter counter, long amount = 1);

// A CUDA stream: a thread that does its jobs in order.
class Stream {
 public:
  static Stream& of(cudaStream_t handle);

  void post(std::function<void()> job);
  // As `post`, but an idle stream lets the caller do the job, which saves a trip to the thread.
  void post_short(std::function<void()> job);
  // Keeps the stream busy for this long, as a kernel would.
  void occupy(double seconds);

  // A mark stands for all the jobs that have been posted so far.
  long mark();
  bool has_passed(long mark);
  void wait_for(long mark);
  bool idle() { return has_passed(mark()); }
  void drain() { wait_for(mark()); }

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  long posted_ = 0, done_ = 0;
  double occupied_until_ = 0;
  long done_after_occupation_ = -1;
};
