// The calls that torch makes to NCCL. Real bytes move between processes, over Unix sockets.
//
// Nothing is buffered: a send does not end until its receive has begun. If a peer goes away, the operation keeps its
// stream busy until the communicator is aborted, as it would over NVLink.
// nccl.h needs nothing from the headers of the small floats, and they need a CUDA compiler's own.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "common.h"

namespace {

using Job = std::function<void()>;
constexpr double POLL_SECONDS = 0.005;

// The sends and receives between ncclGroupStart and ncclGroupEnd run side by side.
thread_local int group_depth = 0;
thread_local std::map<Stream*, std::vector<Job>> grouped;

std::atomic<int> most_blocks_of_a_receive{0};

[[noreturn]] void stop(const char* why) {
  fprintf(stderr, "stand-in for NCCL: %s\n", why);
  abort();
}

size_t bytes_of(size_t elements, ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2 * elements;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * elements;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * elements;
    default: return elements;
  }
}

// How many of an operation's bytes really move.
size_t moved(size_t elements, ncclDataType_t type) {
  return dry() ? std::min(bytes_of(elements, type), DRY_BYTES) : bytes_of(elements, type);
}

template <class T>
void sum_rows(const void* rows, int row_count, size_t elements, void* result) {
  for (size_t column = 0; column < elements; column++) {
    T sum = 0;
    for (int row = 0; row < row_count; row++) sum += static_cast<const T*>(rows)[row * elements + column];
    static_cast<T*>(result)[column] = sum;
  }
}

void sum_rows(ncclDataType_t type, const void* rows, int row_count, size_t elements, void* result) {
  switch (type) {
    case ncclInt8: case ncclUint8: return sum_rows<char>(rows, row_count, elements, result);
    case ncclInt32: return sum_rows<int32_t>(rows, row_count, elements, result);
    case ncclInt64: return sum_rows<int64_t>(rows, row_count, elements, result);
    case ncclFloat32: return sum_rows<float>(rows, row_count, elements, result);
    case ncclFloat64: return sum_rows<double>(rows, row_count, elements, result);
    default: stop("it cannot sum this dtype");
  }
}

sockaddr_un address_of(const ncclUniqueId& id, int rank) {
  sockaddr_un address{AF_UNIX};  // The name begins with a zero byte, so it leaves no file behind.
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.64s.%d", id.internal, rank);
  return address;
}

}  // namespace

struct ncclComm {
  int rank, size, most_blocks;
  std::vector<int> to, from;  // a socket for each peer and direction
  std::atomic<bool> aborted{false};
  std::atomic<int> unfinished{0};
  std::atomic<ncclResult_t> error{ncclSuccess};

  // Blocks until all members have come, and cannot be aborted: NCCL's default.
  ncclComm(const ncclUniqueId& id, int rank, int size, int most_blocks)
      : rank(rank), size(size), most_blocks(most_blocks), to(size, -1), from(size, -1) {
    int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    sockaddr_un own = address_of(id, rank);
    if (bind(server, reinterpret_cast<sockaddr*>(&own), sizeof own) || listen(server, size)) stop("it cannot listen");
    for (int peer = 0; peer < size; peer++) {
      if (peer == rank) continue;
      to[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      sockaddr_un theirs = address_of(id, peer);
      while (connect(to[peer], reinterpret_cast<sockaddr*>(&theirs), sizeof theirs)) sleep_for(POLL_SECONDS);
      write_all(to[peer], &rank, sizeof rank);
    }
    for (int joined = 1; joined < size; joined++) {
      int connection, peer;
      while ((connection = accept4(server, nullptr, nullptr, SOCK_CLOEXEC)) < 0) {}
      read_all(connection, &peer, sizeof peer);
      from[peer] = connection;
    }
    close(server);
    sleep_for(setting("STANDIN_OPEN_SECONDS"));
  }

  void finish() {
    while (unfinished) sleep_for(POLL_SECONDS);
  }

  void release() {
    finish();
    for (int peer = 0; peer < size; peer++) {
      if (peer != rank) close(to[peer]), close(from[peer]);
    }
    sleep_for(setting("STANDIN_CLOSE_SECONDS"));
  }

  // The receiver says how many bytes it expects, and then they travel for `seconds`.
  void send_to(int peer, const void* data, size_t bytes, double seconds = 0) {
    size_t expected;
    if (!read_all(to[peer], &expected, sizeof expected)) return;
    if (expected != bytes) stop("the sizes of a send and its receive differ");
    sleep_for(seconds);
    write_all(to[peer], data, bytes);
  }

  void receive_from(int peer, void* data, size_t bytes) {
    if (write_all(from[peer], &bytes, sizeof bytes)) read_all(from[peer], data, bytes);
  }

  // Member r gets the bytes at `given + r * stride`, and `rows` gets one row from each member.
  void all_to_all(const void* given, size_t stride, void* rows, size_t bytes) {
    for (int sender = 0; sender < size; sender++) {
      for (int receiver = 0; receiver < size; receiver++) {
        const char* source = static_cast<const char*>(given) + receiver * stride;
        char* target = static_cast<char*>(rows) + sender * bytes;
        if (sender == rank && receiver == rank) {
          memmove(target, source, bytes);
        } else if (sender == rank) {
          send_to(receiver, source, bytes);
        } else if (receiver == rank) {
          receive_from(sender, target, bytes);
        }
      }
    }
  }

  ncclResult_t collective(cudaStream_t stream, Job operation) {
    Stream::of(stream).post(tracked(operation));
    return ncclSuccess;
  }

  ncclResult_t point_to_point(cudaStream_t stream, Job operation) {
    ncclGroupStart();
    grouped[&Stream::of(stream)].push_back(tracked(operation));
    return ncclGroupEnd();
  }

  ncclResult_t reduce(const void* given, bool scatter, void* result, size_t elements, ncclDataType_t type,
                      ncclRedOp_t op, cudaStream_t stream) {
    if (op != ncclSum) stop("its only reduction is the sum");
    return collective(stream, [=] {
      size_t bytes = moved(elements, type);
      std::vector<char> rows(bytes * size);
      all_to_all(given, scatter ? bytes : 0, rows.data(), bytes);
      if (!aborted && !dry()) sum_rows(type, rows.data(), size, elements, result);
    });
  }

 private:
  Job tracked(Job operation) {
    unfinished++;
    return [this, operation] {
      operation();
      unfinished--;
    };
  }

  // These return false if the communicator is aborted first.
  bool read_all(int socket, void* data, size_t bytes) { return transfer(socket, POLLIN, data, bytes); }
  bool write_all(int socket, const void* data, size_t bytes) {
    return transfer(socket, POLLOUT, const_cast<void*>(data), bytes);
  }

  bool transfer(int socket, short direction, void* data, size_t bytes) {
    for (char* next = static_cast<char*>(data); bytes;) {
      if (aborted) return false;
      pollfd ready{socket, direction};
      if (poll(&ready, 1, 1000 * POLL_SECONDS) <= 0) continue;
      ssize_t done = direction == POLLOUT ? send(socket, next, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                          : recv(socket, next, bytes, MSG_DONTWAIT);
      if (done > 0) {
        next += done;
        bytes -= done;
      } else if (done == 0 || errno != EAGAIN) {  // The peer has gone.
        if (setting("STANDIN_NETWORK")) error = ncclRemoteError;
        sleep_for(POLL_SECONDS);
      }
    }
    return true;
  }
};

extern "C" {

int standin_most_blocks_of_a_receive() { return most_blocks_of_a_receive; }

// ---- Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "fpipe-standin-%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  count(OPENED);
  *comm = new ncclComm(id, rank, size, config->maxCTAs == NCCL_CONFIG_UNDEF_INT ? 32 : config->maxCTAs);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->finish();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  comm->release();
  count(CLOSED);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->aborted = true;
  comm->release();
  count(ABORTED);
  return ncclSuccess;
}

// ---- Sends and receives

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto& [stream, jobs] : grouped) {
    stream->post([jobs = jobs] {
      std::vector<std::thread> others(jobs.begin() + 1, jobs.end());
      jobs.front()();
      for (std::thread& other : others) other.join();
    });
  }
  grouped.clear();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t elements, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  count(SENDS);
  double rate = 1e6 * setting("STANDIN_MBPS"), seconds = rate ? bytes_of(elements, type) / rate : 0;
  return comm->point_to_point(stream, [=] { comm->send_to(peer, data, moved(elements, type), seconds); });
}

ncclResult_t ncclRecv(void* data, size_t elements, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  most_blocks_of_a_receive = std::max<int>(most_blocks_of_a_receive, comm->most_blocks);
  return comm->point_to_point(stream, [=] { comm->receive_from(peer, data, moved(elements, type)); });
}

// ---- Collectives. They take no time but that of their copies.

ncclResult_t ncclAllReduce(const void* given, void* result, size_t elements, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->reduce(given, false, result, elements, type, op, stream);
}

ncclResult_t ncclReduceScatter(const void* given, void* result, size_t elements, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return comm->reduce(given, true, result, elements, type, op, stream);
}

ncclResult_t ncclAllGather(const void* given, void* rows, size_t elements, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return comm->collective(stream, [=] { comm->all_to_all(given, 0, rows, moved(elements, type)); });
}

ncclResult_t ncclBroadcast(const void* given, void* result, size_t elements, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->collective(stream, [=] {
    size_t bytes = moved(elements, type);
    if (comm->rank != root) return comm->receive_from(root, result, bytes);
    for (int peer = 0; peer < comm->size; peer++) {
      if (peer != root) comm->send_to(peer, given, bytes);
    }
    memmove(result, given, bytes);
  });
}

ncclResult_t ncclBcast(void* data, size_t elements, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, elements, type, root, comm, stream);
}

}  // extern "C"
