// Doubles of the CUDA runtime's calls for devices, streams and events.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <map>
#include <utility>

#include "tests/gpu/doubles/call.h"

namespace poseidon::doubles {
namespace {

struct Event {
  int gpu = 0;
  Point point{};
  bool was_queried = false;
};

auto& events() {
  static auto& all = *new std::map<cudaEvent_t, Event>;
  return all;
}

cudaError_t check_gpu(const Call& call, int gpu) {
  if (call.error != cudaSuccess) return call.error;
  return gpu >= 0 && gpu < gpu_count() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t check_event(const Call& call, cudaEvent_t event) {
  if (call.error != cudaSuccess || events().contains(event)) return call.error;
  return refuse(cudaErrorInvalidResourceHandle, call.name, "there is no such event");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  if (error == cudaErrorInvalidValue) return "invalid argument";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  if (error == cudaErrorDeviceUninitialized) return "invalid device context";
  if (error == cudaErrorInvalidResourceHandle) return "invalid resource handle";
  if (error == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  if (error == cudaErrorLaunchFailure) return "unspecified launch failure";
  return "unknown error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Call call(__func__);
  *count = call.error == cudaSuccess ? gpu_count() : 0;
  return call.error;
}

cudaError_t cudaSetDevice(int gpu) {
  if (const cudaError_t error = check_gpu(Call(__func__), gpu)) return error;
  current_gpu() = gpu;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  const Call call(__func__);
  if (const cudaError_t error = check_gpu(call, gpu)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = capability();
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
    case cudaDevAttrMultiProcessorCount:
    case cudaDevAttrMemoryPoolsSupported:
      *value = 1;
      return cudaSuccess;
    default:
      return call.invalid("that attribute has no double");
  }
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int gpu) {
  const Call call(__func__);
  if (const cudaError_t error = check_gpu(call, gpu)) return error;
  if (length < 13) return call.invalid("an id takes 13 characters");
  std::snprintf(id, length, "0000:%02X:00.0", gpu + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return Call(__func__, nullptr).error;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode threads_mode = cudaStreamCaptureModeGlobal;
  std::swap(*mode, threads_mode);
  return Call(__func__).error;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  const Call call(__func__, nullptr);
  if (call.error != cudaSuccess) return call.error;
  if (flags != cudaStreamNonBlocking) return call.invalid("the stream would synchronise with the null stream");
  *stream = new_lane(current_gpu(), true);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Call call(__func__, stream);
  if (call.error != cudaSuccess) return call.error;
  if (call.lane->is_null) return refuse(cudaErrorInvalidResourceHandle, call.name, "that is the null stream");
  delete_lane(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return Call(__func__, stream).error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Call call(__func__, stream);
  if (const cudaError_t error = check_event(call, event)) return error;
  if (flags != cudaEventWaitDefault) return call.invalid("the other flags are for a capture");
  if (variable("FAKE_CUDA_BREAK") == (call.lane->is_poseidons ? "follow" : "lead")) return cudaSuccess;
  return call.queue({.after = events()[event].point});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  static std::uintptr_t last_handle = 0;
  const Call call(__func__, nullptr);
  if (call.error != cudaSuccess) return call.error;
  if ((flags & ~(cudaEventDisableTiming | cudaEventBlockingSync)) != 0) return call.invalid("unknown flags");
  *event = reinterpret_cast<cudaEvent_t>(last_handle += 8);
  events()[*event] = {current_gpu()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Call call(__func__);
  if (const cudaError_t error = check_event(call, event)) return error;
  events().erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call call(__func__, stream);
  if (const cudaError_t error = check_event(call, event)) return error;
  if (events()[event].gpu != call.lane->gpu) {
    return refuse(cudaErrorInvalidResourceHandle, call.name, "the event and the stream are on different devices");
  }
  events()[event] = {call.lane->gpu, end_of(call.lane)};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call call(__func__, nullptr, cudaErrorLaunchFailure);
  if (const cudaError_t error = check_event(call, event)) return error;
  Event& state = events()[event];
  const bool has_passed = std::exchange(state.was_queried, true) ? advance(state.point) : is_reached(state.point);
  if (const cudaError_t fault = fault_of(state.gpu)) return fault;
  return has_passed ? cudaSuccess : cudaErrorNotReady;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace poseidon::doubles
