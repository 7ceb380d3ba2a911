// The scheme `allreduce`: the workers sum among themselves. On the host it takes any type and operation, so it also
// serves `Session::allreduce`.
#include "allreduce/algorithms.h"
#include "core/device/device.h"
#include "core/gpu/nccl_group.h"
#include "core/math/tensor_view.h"
#include "core/scheme/scheme_type.h"

namespace poseidon {
namespace {

class AllreduceScheme final : public Scheme {
 public:
  explicit AllreduceScheme(const SchemeContext& context) : workers_(context.workers), device_(context.device) {}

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
    Task algorithm = (is_half(values.dtype) ? direct_allreduce : ring_allreduce)(workers_, round, values, bytes_sent_);
    co_await algorithm;
  }

  /// So few values cost latency alone, and the roll call has already paid for that.
  [[nodiscard]] bool rides_in_roll_call() const {
    return !device_.is_gpu() && workers_.size() > 1 && values_.size_bytes() * (workers_.size() - 1) <= roll_call_bytes;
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
  Tensor values_;
  bool has_values_ = false;
};

Cost estimate_allreduce(const Layer& layer, const CostModel& costs) {
  const double share_bytes = layer.size_bytes() * (costs.workers - 1) / costs.workers;
  // Over NCCL, the sums of a 16-bit type travel as float32.
  const double sent_bytes = share_bytes * (costs.uses_nccl() && is_half(layer.weights.dtype) ? 3 : 2);
  const double trips = (opening_trips + 2 * (costs.workers - 1)) * costs.latency_share(layer);
  return {.worker_link_s = sent_bytes / costs.rates.link_bytes_per_s,
          .product_s = costs.rebuild_s(layer, layer.most_rows),
          .adding_s = share_bytes / costs.rates.add_bytes_per_s,
          .latency_s = trips * costs.rates.latency_s,
          .bytes_sent = sent_bytes,
          .memory_bytes = costs.fused_bytes(layer)};
}

}  // namespace

extern const SchemeType allreduce_scheme{
    .name = "allreduce", .make = make_scheme<AllreduceScheme>, .estimate = estimate_allreduce};

}  // namespace poseidon
