// The scheme `allreduce`: the workers sum among themselves. On the host it takes any type and operation, so it also
// serves `Session::allreduce`.
#include "allreduce/algorithms.h"
#include "allreduce/estimate.h"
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
    if (quantises_on_device() && device_.is_gpu()) static_cast<void>(arithmetic.scratch(arithmetic.batch_values()));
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

  /// A lossy code is of weighted values.
  [[nodiscard]] bool starts_ahead() const override {
    return !device_.is_gpu() && !quantises_on_device() && !rides_in_roll_call();
  }

  Task exchange(const Round& round) override {
    if (workers_.size() == 1 || round.is_void()) co_return;
    if (rides_in_roll_call()) {
      sum_roll_call(round);
    } else if (!device_.is_gpu()) {
      Task on_host = reduce(round, values_, 0);
      co_await on_host;
    } else if (quantises_on_device()) {
      Task coded = reduce_among(workers_, round, values_, device_, 0);
      co_await coded;
    } else if (NcclGroup* nccl_group = nccl_group_among(workers_, device_)) {
      Task over_nccl = nccl_group->allreduce(round, values_, bytes_sent_);
      co_await over_nccl;
    } else {
      const Access access = round.contributes(workers_.me()) ? Access::update : Access::write;
      Task over_mpi = in_pieces(workers_.transport().executor(), device_, {bytes_of(values_)}, access,
                                [&](std::uint64_t number, Bytes piece) { return reduce_piece(round, number, piece); });
      co_await over_mpi;
    }
  }

 private:
  /// Among sites it is their sums that are coded, and those are on the host.
  [[nodiscard]] bool quantises_on_device() const { return code_.bits > 0 && !workers_.spans_sites(); }

  Task reduce_piece(Round round, std::uint64_t number, Bytes piece) {
    round.id = round.id.plus(number);
    const std::size_t value_bytes = size_of(values_.dtype);
    const Tensor values(piece.data(), values_.dtype, {static_cast<std::int64_t>(piece.size() / value_bytes)});
    Task whole = reduce(round, values, piece_offset_bytes(number) / value_bytes);
    co_await whole;
  }

  /// For values on the host. `first` is where they start among all of the tensor's.
  Task reduce(const Round& round, const Tensor& values, std::size_t first) {
    if (!workers_.spans_sites()) return reduce_among(workers_, round, values, host_device(), first);
    const auto among_relays = [this, first](const Communicator& relays, const Round& theirs, Tensor sums,
                                            std::size_t offset) {
      return reduce_among(relays, theirs, std::move(sums), host_device(), first + offset);
    };
    return site_allreduce(workers_, round, values, among_relays, code_.bits > 0 ? code_.share : 1, bytes_sent_);
  }

  Task reduce_among(const Communicator& members, const Round& round, Tensor values, Device& device, std::size_t first) {
    std::unique_ptr<Coder> coder;
    const bool halves = goes_by_halving(values.size_bytes(), members.size());
    if (code_.bits > 0) {
      coder = make_quantiser(members, round, device.task_arithmetic(), values, code_.bits,
                             error_.subspan(first, values.count()));
    } else if (code_.packing != Packing::none && !halves) {
      coder = make_packer(members, round, values, code_.packing);
    }
    auto uncoded = is_half(values.dtype) ? direct_allreduce : ring_allreduce;
    if (halves) uncoded = halving_allreduce;
    if (members.size() == 2 && values.size_bytes() <= most_swapped_bytes) uncoded = swap_allreduce;
    Task algorithm = coder ? coded_allreduce(members, round, values.count(), *coder, bytes_sent_)
                           : uncoded(members, round, values, bytes_sent_);
    co_await algorithm;
  }

  /// So few values cost latency alone, and the roll call has already paid for that.
  [[nodiscard]] bool rides_in_roll_call() const {
    return !device_.is_gpu() && code_.bits == 0 && workers_.size() > 2 &&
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

}  // namespace

extern const SchemeType allreduce_scheme{
    .name = "allreduce", .make = make_scheme<AllreduceScheme>, .estimate = estimate_allreduce};

}  // namespace poseidon
