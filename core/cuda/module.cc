// The driver: streams, events and memory. Only its destructor waits for the device.
#include <array>
#include <mutex>
#include <optional>
#include <vector>

#include "core/cuda/code_kernels.h"
#include "core/cuda/communicator.h"
#include "core/cuda/handles.h"
#include "core/cuda/kernels.h"
#include "core/cuda/products.h"
#include "core/device/driver.h"

namespace poseidon::cuda {
namespace {

template <class Byte>
std::vector<CodedValues<Byte>> for_kernels(std::span<const CodedRun<std::span<Byte>>> runs) {
  std::vector<CodedValues<Byte>> all;
  for (const auto& [bits, values, code] : runs) all.push_back({values.data(), values.size(), code.data(), bits});
  return all;
}

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int index) : index_(index) {
    make_current();
    if (attribute(cudaDevAttrMemoryPoolsSupported) == 0) {
      throw Error("GPU " + std::to_string(index) +
                  " has no memory pools (cudaMallocAsync), which Poseidon needs; some virtual GPUs lack them");
    }
    // The link waits for these streams, so their kernels go ahead of backward's.
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    for (OwnedStream& owner : streams_) {
      cudaStream_t stream = nullptr;
      check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "cudaStreamCreateWithPriority");
      owner.reset(stream);
    }
    bad_index_ = new (allocate_pinned(sizeof(std::int64_t))) std::int64_t{};
    products_.emplace(stream(Queue::work), attribute(cudaDevAttrComputeCapabilityMajor), bad_index_);
    checksums_.emplace(stream(Queue::work));
  }

  ~CudaDriver() override { forgive(cudaSetDevice(index_)); }

  /// Putting the thread's earlier device back would make a context on GPU 0 for every thread that never chose one.
  void make_current() override { check(cudaSetDevice(index_), "cudaSetDevice"); }

  std::string bus_id() override {
    std::array<char, 32> id{};
    check(cudaDeviceGetPCIBusId(id.data(), id.size(), index_), "cudaDeviceGetPCIBusId");
    return id.data();
  }

  std::string kind() override {
    return "compute capability " + std::to_string(attribute(cudaDevAttrComputeCapabilityMajor)) + "." +
           std::to_string(attribute(cudaDevAttrComputeCapabilityMinor)) + ", " +
           std::to_string(attribute(cudaDevAttrMultiProcessorCount)) + " multiprocessors and cuBLAS " +
           std::to_string(products_->blas_version());
  }

  bool holds(const void* address) override {
    make_current();
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, address), "cudaPointerGetAttributes");
    return attributes.type == cudaMemoryTypeManaged ||
           (attributes.type == cudaMemoryTypeDevice && attributes.device == index_);
  }

  void adopt_thread() override {
    make_current();
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
  }

  std::byte* allocate(std::size_t size_bytes, Queue queue) override {
    make_current();
    return static_cast<std::byte*>(allocate_async(size_bytes, stream(queue)));
  }

  void release(std::byte* memory, Queue queue) noexcept override {
    forgive(cudaSetDevice(index_));
    forgive(cudaFreeAsync(memory, stream(queue)));
  }

  std::byte* allocate_pinned(std::size_t size_bytes) override {
    make_current();
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, size_bytes, cudaHostAllocDefault), "cudaHostAlloc");
    const std::lock_guard lock(lists_mutex_);
    return pinned_.emplace_back(static_cast<std::byte*>(memory)).get();
  }

  void follow(Stream caller) override { order(caller, caller, stream(Queue::work)); }
  void lead(Stream caller) override { order(caller, stream(Queue::work), caller); }

  Event record_event(Queue queue) override {
    make_current();
    return record(stream(queue));
  }

  bool has_passed(Event event) override {
    make_current();
    const cudaError_t result = cudaEventQuery(event);
    if (result == cudaErrorNotReady) return false;
    check(result, "work that was queued earlier");
    recycle(event);
    if (const std::int64_t index = *static_cast<volatile std::int64_t*>(bad_index_); index != 0) {
      throw DriverError("an embedding's input factor holds the index " + std::to_string(index) +
                        ", which is not a row of its table");
    }
    return true;
  }

  void copy(ConstBytes from, Bytes to, Queue queue) override {
    if (from.empty()) return;
    make_current();
    check(cudaMemcpyAsync(to.data(), from.data(), from.size(), cudaMemcpyDefault, stream(queue)), "cudaMemcpyAsync");
  }

  void copy_each(std::span<const Copy> copies, Queue queue) override {
    make_current();
    std::vector<Run> runs;
    for (const auto& [from, to] : copies) runs.push_back({from.data(), to.data(), from.size()});
    copy_runs(stream(queue), runs);
  }

  void zero(Bytes bytes, Queue queue) override {
    if (bytes.empty()) return;
    make_current();
    check(cudaMemsetAsync(bytes.data(), 0, bytes.size(), stream(queue)), "cudaMemsetAsync");
  }

  void scale(const ConstTensor& from, const Tensor& to, double multiplier, double divisor, Queue queue) override {
    make_current();
    cuda::scale(stream(queue), {from.data, from.dtype}, {to.data, to.dtype}, from.count(), multiplier, divisor);
  }

  void compare(ConstBytes a, ConstBytes b, std::uint64_t* differs) override {
    make_current();
    cuda::compare(stream(Queue::work), a.data(), b.data(), a.size(), differs);
  }

  void checksum(std::span<const ConstBytes> runs, std::uint64_t* checksums) override {
    make_current();
    const std::lock_guard lock(scratch_mutex_);
    const std::span sums(checksums_->take<std::uint64_t>(runs.size()), runs.size());
    zero(std::as_writable_bytes(sums), Queue::work);
    std::vector<Run> summed;
    for (const ConstBytes run : runs) summed.push_back({run.data(), &sums[summed.size()], run.size()});
    add_checksums(stream(Queue::work), summed);
    copy(std::as_bytes(sums), std::as_writable_bytes(std::span(checksums, runs.size())), Queue::work);
  }

  void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add,
               bool allow_tf32) override {
    if (gradient.count() == 0) return;
    make_current();
    const std::lock_guard lock(scratch_mutex_);
    kind_by_kind(kind, pairs, add, [&](FactorKind one_kind, std::span<const ScaledFactors> some, bool adds) {
      if (one_kind == FactorKind::linear) return products_->linear(some, gradient, adds, allow_tf32);
      products_->embedding(some, gradient, adds);
    });
  }

  void apply(SplitAction action, std::span<const Split> splits, double* results, Queue queue) override {
    make_current();
    const std::vector all(splits.begin(), splits.end());
    Scratch scratch(stream(queue));
    cuda::apply(stream(queue), action, all, results,
                scratch.take<double>(results != nullptr ? scratch_to_apply(all) : 0));
  }

  void quantise(Fit fit, std::uint32_t salt, std::span<const RunToCode> runs, Queue queue) override {
    make_current();
    cuda::quantise(stream(queue), fit, salt, for_kernels(runs));
  }

  void add_dequantised(float weight, std::span<const RunToDecode> runs, Queue queue) override {
    make_current();
    cuda::add_dequantised(stream(queue), weight, for_kernels(runs));
  }

  void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error, Queue queue) override {
    if (fresh.empty()) return;
    make_current();
    Scratch scratch(stream(queue));
    cuda::carry_error(stream(queue), own.data(), own.size() / fresh.size(), fresh.data(), error.data(), fresh.size(),
                      scratch.take<double>(scratch_to_carry(fresh.size())));
  }

  ByteString new_nccl_id() override {
    make_current();
    return cuda::new_nccl_id();
  }

  std::unique_ptr<Nccl> connect(ConstBytes id, int worker, int workers) override {
    make_current();
    return cuda::connect(id, worker, workers, stream(Queue::traffic));
  }

 private:
  [[nodiscard]] int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index_), "cudaDeviceGetAttribute");
    return value;
  }

  [[nodiscard]] cudaStream_t stream(Queue queue) const { return streams_[static_cast<std::size_t>(queue)].get(); }

  cudaEvent_t record(cudaStream_t stream) {
    cudaEvent_t event = nullptr;
    if (const std::lock_guard lock(lists_mutex_); !free_events_.empty()) {
      event = free_events_.back();
      free_events_.pop_back();
    } else {
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
      events_.emplace_back(event);
    }
    check(cudaEventRecord(event, stream), "cudaEventRecord");
    return event;
  }

  void recycle(cudaEvent_t event) {
    const std::lock_guard lock(lists_mutex_);
    free_events_.push_back(event);
  }

  void order(cudaStream_t caller, cudaStream_t first, cudaStream_t second) {
    make_current();
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(caller, &capture), "cudaStreamIsCapturing");
    if (capture != cudaStreamCaptureStatusNone) throw Error("an exchange cannot be captured in a CUDA graph");
    cudaEvent_t event = record(first);
    check(cudaStreamWaitEvent(second, event, cudaEventWaitDefault), "cudaStreamWaitEvent");
    recycle(event);  // The wait is for the event as it was recorded then.
  }

  int index_;
  std::array<OwnedStream, queue_count> streams_;

  std::mutex lists_mutex_;  ///< Guards this group.
  std::vector<OwnedEvent> events_;
  std::vector<cudaEvent_t> free_events_;
  std::vector<OwnedPinned> pinned_;

  std::int64_t* bad_index_ = nullptr;

  std::mutex scratch_mutex_;  ///< Guards this group.
  std::optional<Products> products_;
  std::optional<Scratch> checksums_;
};

int count_gpus() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess && count > 0) return count;
  throw Error(std::string("CUDA finds no GPU: ") +
              cudaGetErrorString(result == cudaSuccess ? cudaErrorNoDevice : result) +
              ". See that nvidia-smi works and shows CUDA " + std::to_string(CUDART_VERSION / 1000) +
              " or later, and what CUDA_VISIBLE_DEVICES says");
}

std::unique_ptr<Driver> open(int index) {
  if (const int count = count_gpus(); index < 0 || index >= count) {
    throw Error("there is no GPU " + std::to_string(index) + ": CUDA finds " + std::to_string(count));
  }
  return std::make_unique<CudaDriver>(index);
}

void when_out_of_memory(EmptyCache empty_cache) { empty_frameworks_cache = empty_cache; }

}  // namespace
}  // namespace poseidon::cuda

extern "C" POSEIDON_API const poseidon::CudaModule poseidon_cuda{
    POSEIDON_VERSION, poseidon::cuda::count_gpus, poseidon::cuda::open, poseidon::cuda::when_out_of_memory};
