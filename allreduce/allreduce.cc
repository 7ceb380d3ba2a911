// The scheme `allreduce`: the workers sum among themselves. On the host it takes any type and operation, so it also
// serves `Session::allreduce`.
#include "allreduce/algorithms.h"
#include "core/code/quantiser.h"
#include "core/device/device.h"
#include "core/gpu/nccl_group.h"
#include "core/math/tensor_view.h"
#include "core/scheme/scheme_type.h"

namespace poseidon {
namespace {

class AllreduceScheme final : public Scheme {
 public:
  explicit AllreduceScheme(const SchemeContext& context)
      : workers_(context.workers), device_(context.device), code_(context.code), error_(context.error) {
    // Here and not in a task, since it may call a GPU's driver.
    Arithmetic& arithmetic = device_.task_arithmetic();
    if (code_.bits > 0 && device_.is_gpu()) static_cast<void>(arithmetic.scratch(arithmetic.batch_values()));
  }

  void stage(const Gradient& gradient) override {
    values_ = gradient.buffer;
    has_values_ = gradient.has_dense;
  }

  ByteString metadata() override {
    if (!rides_in_roll_call() || !has_values_) return {};
    const Bytes bytes = bytes_of(values_);
    bytes_sent_ += bytes.size() * (workers_.size() - 1);
    return {bytes.begin(), bytes.end()};
  }

  Task exchange(const Round& round) override {
    if (!round.anyone_contributes() || workers_.size() == 1) co_return;
    if (rides_in_roll_call()) {
      sum_roll_call(round);
    } else if (code_.bits > 0) {
      const auto coder = make_quantiser(workers_, round, device_.task_arithmetic(), values_, code_.bits, error_);
      Task coded = coded_allreduce(workers_, round, values_.count(), *coder, bytes_sent_);
      co_await coded;
    } else if (NcclGroup* nccl_group = device_.nccl_group()) {
      Task over_nccl = nccl_group->allreduce(round, values_, bytes_sent_);
      co_await over_nccl;
    } else {
      const Access access = round.weights[workers_.me()] != 0 ? Access::update : Access::write;
      Task over_mpi = in_pieces(workers_.transport().executor(), device_, {bytes_of(values_)}, access,
                                [&](std::uint64_t number, Bytes piece) { return reduce(round, number, piece); });
      co_await over_mpi;
    }
  }

 private:
  Task reduce(Round round, std::uint64_t number, Bytes piece) {
    round.id = round.id.plus(number);
    const Tensor values(piece.data(), values_.dtype,
                        {static_cast<std::int64_t>(piece.size() / size_of(values_.dtype))});
    std::unique_ptr<Coder> coder;
    if (code_.packing != Packing::none) coder = make_packer(workers_, round, values, code_.packing);
    const auto uncoded = is_half(values.dtype) ? direct_allreduce : ring_allreduce;
    Task algorithm = coder ? coded_allreduce(workers_, round, values.count(), *coder, bytes_sent_)
                           : uncoded(workers_, round, values, bytes_sent_);
    co_await algorithm;
  }

  /// So few values cost latency alone, and the roll call has already paid for that.
  [[nodiscard]] bool rides_in_roll_call() const {
    return !device_.is_gpu() && code_.bits == 0 && workers_.size() > 1 &&
           values_.size_bytes() * (workers_.size() - 1) <= roll_call_bytes;
  }

  void sum_roll_call(const Round& round) const {
    std::vector<ByteString> aligned;
    std::vector<Term> terms;
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const ByteString& values = aligned.emplace_back(round.metadata[worker].begin(), round.metadata[worker].end());
      terms.push_back({values.data(), round.weights[worker]});
    }
    combine(round.operation, values_.dtype, terms, round.divisor, bytes_of(values_));
  }

  const Communicator& workers_;
  Device& device_;
  Code code_;
  std::span<float> error_;
  Tensor values_;
  bool has_values_ = false;
};

Code code_for(const Layer& layer, const CostModel& costs) {
  // Packed exponents save an eighth of the bytes, for a core's time. On faster links, backward hides that much anyway.
  constexpr double slow_link_bytes_per_s = 250e6 / 8;
  const DType dtype = layer.weights.dtype;
  if (costs.workers == 1) return {};
  if (const int bits = costs.lossy_bits(layer); bits > 0) {
    return {.bits = bits,
            .share = static_cast<double>(quantised_bytes(bits, layer.weights.count())) / layer.size_bytes()};
  }
  if (costs.one_host || costs.uses_nccl() || (dtype != DType::float32 && dtype != DType::bfloat16)) return {};
  const bool packs_exponents = costs.rates.link_bytes_per_s < slow_link_bytes_per_s;
  const auto own_bits = static_cast<double>(8 * size_of(dtype));
  const double part_bits = layer.fits_16_bits ? 16 : own_bits;
  const double mean_bits = costs.workers == 2 ? part_bits : own_bits;
  const double share = ((part_bits + mean_bits) / 2 - (packs_exponents ? 4 : 0)) / own_bits;
  // The ring leaves a host once, but coded values leave it once for each of its workers.
  if (share * costs.direct_crossings() >= 1) return {};
  return {.packing = packs_exponents ? Packing::exponents : Packing::narrow, .share = share};
}

Cost estimate_allreduce(const Layer& layer, const CostModel& costs) {
  const double share_bytes = layer.size_bytes() * (costs.workers - 1) / costs.workers;
  // Over NCCL, the sums of a 16-bit type travel as float32.
  const double sent_bytes = share_bytes * (costs.uses_nccl() && is_half(layer.weights.dtype) ? 3 : 2);
  const double trips = (opening_trips + 2 * (costs.workers - 1)) * costs.latency_share(layer);
  Cost cost{.worker_link_s = sent_bytes / costs.rates.link_bytes_per_s,
            .product_s = costs.rebuild_s(layer, layer.most_rows),
            .adding_s = share_bytes / costs.rates.add_bytes_per_s,
            .latency_s = trips * costs.rates.latency_s,
            .bytes_sent = sent_bytes,
            .memory_bytes = costs.fused_bytes(layer),
            .code = code_for(layer, costs)};
  if (cost.code.bits == 0 && cost.code.packing == Packing::none) return cost;

  // A code takes as long as so many sums. Values are packed on the host, and rounded on their own device.
  const double sums = cost.code.bits > 0 ? 6 : 2;
  cost.bytes_sent = 2 * share_bytes * cost.code.share;
  cost.worker_link_s = cost.bytes_sent * costs.direct_crossings() / costs.host.link_bytes_per_s;
  cost.adding_s = sums * share_bytes / (cost.code.bits > 0 ? costs.rates : costs.host).add_bytes_per_s;
  const double share = cost.code.bits > 0 ? 1 : costs.latency_share(layer);
  cost.latency_s = (opening_trips + (costs.workers == 2 ? 1 : 2)) * share * costs.host.latency_s;
  return cost;
}

}  // namespace

extern const SchemeType allreduce_scheme{
    .name = "allreduce", .make = make_scheme<AllreduceScheme>, .estimate = estimate_allreduce};

}  // namespace poseidon
