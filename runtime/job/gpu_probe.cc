#include <array>

#include "core/gpu/nccl_group.h"
#include "runtime/job/probe.h"

namespace poseidon {
namespace {

Task leave_alone() { co_return; }

/// Each figure comes from more and more work, until that takes long enough to hide what it costs to start it.
class GpuProbe {
 public:
  GpuProbe(Job& job, Device& gpu) : job_(job), gpu_(gpu) {
    gpu.zero(memory_.resize(most_bytes));
    job.catch_up(gpu, probe_call);
  }

  /// NCCL takes the memory for a kind of call when it first makes one, and later there may be none.
  void try_broadcasts() {
    NcclGroup* const nccl_group = gpu_.nccl_group();
    if (nccl_group == nullptr) return;
    for (const int roots : {1, workers()}) {
      std::vector<Bytes> parts(workers());
      for (int root = 0; root < roots; ++root) parts[root] = memory_.bytes().subspan(root * kibibyte, kibibyte);
      collectives_.allgather_bytes(probe_call);
      collectives_.run(nccl_group->broadcast_each(collectives_.next_id(), 0, std::move(parts)), probe_call);
    }
  }

  /// Of one hop. An allreduce has 2(P-1), and the chief's word before them.
  double latency_s() {
    return slowest_best_s(job_, 4, [&] { allreduce(sizeof(float) * workers()); }) / (2 * workers());
  }

  double link_bytes_per_s() {
    constexpr double long_enough_s = 0.025;
    const double rate = grow(64 * kibibyte, most_bytes, long_enough_s, [&](std::size_t bytes) { allreduce(bytes); });
    return rate * 2 * (workers() - 1) / workers();
  }

  double copy_bytes_per_s() {
    return grow(mebibyte, most_bytes, short_s, [&](std::size_t size_bytes) {
      collectives_.run(
          in_pieces(job_.workers().transport().executor(), gpu_, {memory_.bytes().first(size_bytes)}, Access::update,
                    [](std::uint64_t /*number*/, Bytes /*piece*/) { return leave_alone(); }),
          probe_call);
    });
  }

  /// Tensor cores multiply bfloat16 as quickly as float16.
  double gemm_flops_per_s(DType factor_type, bool allow_tf32) {
    constexpr std::int64_t side = 2048;
    constexpr std::size_t most_rows = 4096;
    static_assert((side + most_rows) * side * sizeof(float) <= most_bytes);
    const Tensor gradient(memory_.bytes().data(), DType::float32, {side, side});
    const auto multiply = [&](std::size_t rows) {
      const ConstTensor factor(memory_.bytes().data() + gradient.size_bytes(), factor_type,
                               {static_cast<std::int64_t>(rows), side});
      for (int repeat = 0; repeat < repeats; ++repeat) {
        gpu_.rebuild(FactorKind::linear, std::array{ScaledFactors{{factor, factor}}}, gradient, /*add=*/false,
                     allow_tf32);
      }
      job_.catch_up(gpu_, probe_call);
    };
    return 2.0 * side * side * repeats * grow(1, most_rows, short_s, multiply);
  }

  double add_bytes_per_s() {
    return repeats * grow(2 * mebibyte, most_bytes / 2, short_s, [&](std::size_t size_bytes) {
             for (int repeat = 0; repeat < repeats; ++repeat) {
               gpu_.copy(memory_.bytes().first(size_bytes), memory_.bytes().last(size_bytes));
             }
             job_.catch_up(gpu_, probe_call);
           });
  }

 private:
  static constexpr std::size_t most_bytes = 64 * mebibyte;
  static constexpr double short_s = 0.002;
  /// A fast GPU is done with all of the memory sooner than the host can notice.
  static constexpr int repeats = 4;

  [[nodiscard]] int workers() const { return job_.workers().size(); }

  /// Returns the amount that is done in a second. A first try may load kernels, or pin memory.
  double grow(std::size_t amount, std::size_t most, double long_enough_s,
              const std::function<void(std::size_t)>& work) {
    for (;; amount *= 4) {
      const double seconds = slowest_best_s(job_, 2, [&] { work(amount); });
      if (seconds > long_enough_s || amount >= most) return static_cast<double>(amount) / seconds;
    }
  }

  void allreduce(std::size_t size_bytes) {
    const auto count = static_cast<std::int64_t>(size_bytes / sizeof(float));
    const auto scheme = plain_allreduce().make(job_.context_on(gpu_));
    scheme->stage({Tensor(memory_.bytes().data(), DType::float32, {count})});
    const Round round{collectives_.next_id(), 0, std::vector<double>(workers(), 1), static_cast<double>(workers())};
    collectives_.allgather_bytes(probe_call);  // NCCL takes an exchange only after a roll call.
    collectives_.run(scheme->exchange(round), probe_call);
  }

  Job& job_;
  Collectives& collectives_ = job_.collectives();
  Device& gpu_;
  Buffer memory_{gpu_.memory()};
};

}  // namespace

GpuRates measure_gpu_rates(Job& job, Device& gpu) {
  if (job.workers().size() == 1) return {};
  GpuProbe probe(job, gpu);
  probe.try_broadcasts();
  return {{probe.latency_s(), probe.link_bytes_per_s(), probe.gemm_flops_per_s(DType::float32, /*allow_tf32=*/false),
           probe.add_bytes_per_s(), find_unlike_rounding(job, gpu.kind())},
          probe.copy_bytes_per_s(),
          gpu.nccl_group() != nullptr,
          probe.gemm_flops_per_s(DType::float16, /*allow_tf32=*/false),
          probe.gemm_flops_per_s(DType::float32, /*allow_tf32=*/true)};
}

}  // namespace poseidon
