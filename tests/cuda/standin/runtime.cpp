// The calls that torch makes to the CUDA runtime, the driver and cuBLAS. Device memory is host memory.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "common.h"

namespace {

constexpr size_t DEVICE_BYTES = 80ul << 30;
constexpr int MULTIPROCESSORS = 132, BLOCK_THREADS = 1024, BLOCK_SHARED_BYTES = 49152, GRID_WIDTH = 2147483647;

thread_local int current_device = 0;
thread_local cudaStream_t cublas_stream = nullptr;

// Never deleted: torch frees memory and streams while the process exits.
struct Registry {
  std::mutex mutex;
  std::map<void*, size_t> allocations;
  std::vector<Stream*> streams{&Stream::of(nullptr)};
}& registry = *new Registry;

struct Event {
  bool timed;
  Stream* stream = nullptr;  // where it was last recorded
  long mark = 0;
  std::shared_ptr<double> time = std::make_shared<double>(0);

  bool happened() const { return !stream || stream->has_passed(mark); }
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// The numbers of the GPUs that this process may use.
std::vector<int> visible_devices() {
  std::vector<int> devices;
  if (const char* listed = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream items(listed);
    for (std::string item; getline(items, item, ',');) devices.push_back(stoi(item));
  } else {
    for (int device = 0; device < setting("STANDIN_GPUS", 16); device++) devices.push_back(device);
  }
  return devices;
}

int matrix_product(double m, double n, double k) {
  count(LAUNCHES);
  if (double gflops = setting("STANDIN_GFLOPS")) Stream::of(cublas_stream).occupy(2 * m * n * k / (gflops * 1e9));
  return 0;
}

template <class T>
cudaError_t answer(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

// ---- Devices. They describe themselves as an H100 would.

cudaError_t cudaGetDeviceCount(int* devices) { return answer<int>(devices, visible_devices().size()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp p{};
  strcpy(p.name, "stand-in (no GPU)");
  p.uuid.bytes[0] = 1 + visible_devices().at(device);
  p.major = 9;
  p.totalGlobalMem = DEVICE_BYTES;
  p.multiProcessorCount = MULTIPROCESSORS;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = BLOCK_THREADS;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxGridSize[0] = GRID_WIDTH;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = BLOCK_SHARED_BYTES;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 232448;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  return answer(properties, p);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, 9);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, 0);
    case cudaDevAttrMultiProcessorCount: return answer(value, MULTIPROCESSORS);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, BLOCK_SHARED_BYTES);
    case cudaDevAttrMaxGridDimX: return answer(value, GRID_WIDTH);
    default: return answer(value, BLOCK_THREADS);
  }
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  cudaFuncAttributes found{};
  found.ptxVersion = found.binaryVersion = 90;
  found.maxThreadsPerBlock = BLOCK_THREADS;
  return answer(attributes, found);
}

int cuCtxGetCurrent(void** context) { return answer<void*>(context, &registry); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

// ---- Memory

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = DEVICE_BYTES;
  return answer(total, DEVICE_BYTES);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard lock(registry.mutex);
  registry.allocations[memory] = bytes;
  return answer(pointer, memory);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  cudaDeviceSynchronize();  // as the real one does
  std::lock_guard lock(registry.mutex);
  munmap(pointer, registry.allocations.extract(pointer).mapped());
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return answer(pointer, aligned_alloc(512, (bytes + 511) / 512 * 512));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return answer(attributes, cudaPointerAttributes{});
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  Stream& stream = Stream::of(handle);
  if (kind == cudaMemcpyDeviceToDevice) {
    count(DEVICE_COPIES);
    if (!dry() || bytes <= DRY_BYTES) stream.post_short([=] { memmove(target, source, bytes); });
  } else if (kind == cudaMemcpyHostToDevice) {  // As for pageable memory, the source is read before the call returns.
    count(BYTES_TO_DEVICE, bytes);
    auto staged = std::make_shared<std::string>(static_cast<const char*>(source), bytes);
    stream.post_short([=] { memcpy(target, staged->data(), bytes); });
  } else {
    stream.drain();
    memcpy(target, source, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  count(LAUNCHES);
  if (!dry()) Stream::of(stream).post_short([=] { memset(target, value, bytes); });
  return cudaSuccess;
}

// ---- Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  std::lock_guard lock(registry.mutex);
  return answer(handle, reinterpret_cast<cudaStream_t>(registry.streams.emplace_back(new Stream)));
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return Stream::of(stream).idle() ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count(SYNCS);
  Stream::of(stream).drain();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  count(SYNCS);
  std::unique_lock lock(registry.mutex);
  std::vector<Stream*> streams = registry.streams;
  lock.unlock();
  for (Stream* stream : streams) stream->drain();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}

// ---- Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return answer(handle, reinterpret_cast<cudaEvent_t>(new Event{!(flags & cudaEventDisableTiming)}));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  Event& event = event_of(handle);
  event.stream = &Stream::of(stream);
  if (event.timed) event.stream->post_short([time = event.time] { *time = now(); });
  event.mark = event.stream->mark();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return event_of(event).happened() ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  count(SYNCS);
  const Event& event = event_of(handle);
  if (event.stream) event.stream->wait_for(event.mark);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return answer<float>(milliseconds, 1000 * (*event_of(end).time - *event_of(start).time));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = event_of(handle);  // a copy: recording the event again does not change this wait
  if (!event.happened()) Stream::of(stream).post([event] { event.stream->wait_for(event.mark); });
  return cudaSuccess;
}

// ---- cuBLAS. Plain matrix products take time, and compute nothing.

int cublasCreate_v2(void** handle) { return answer<void*>(handle, new int); }
int cublasLtCreate(void** handle) { return answer<void*>(handle, new int); }
int cublasSetStream_v2(void*, cudaStream_t stream) { return answer(&cublas_stream, stream); }
int cublasSgemm_v2(void*, int, int, int m, int n, int k) { return matrix_product(m, n, k); }
int cublasSgemmEx(void*, int, int, int m, int n, int k) { return matrix_product(m, n, k); }
int cublasGemmEx(void*, int, int, int m, int n, int k) { return matrix_product(m, n, k); }

}  // extern "C"

// ---- Calls that ignore their arguments. The assembler name spares each its real signature.

#define STUB(name, body)                      \
  extern "C" int stub_##name() __asm__(#name); \
  int stub_##name() { body; return 0; }
#define DOES_NOTHING(name) STUB(name, )
#define COUNTS_A_LAUNCH(name) STUB(name, count(LAUNCHES))

DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(cudaFreeHost)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2)

COUNTS_A_LAUNCH(__cudaLaunchKernel)
COUNTS_A_LAUNCH(cudaLaunchKernel)
COUNTS_A_LAUNCH(cudaLaunchKernelExC)
COUNTS_A_LAUNCH(cublasGemmStridedBatchedEx)
COUNTS_A_LAUNCH(cublasSgemmStridedBatched)
