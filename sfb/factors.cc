// In a step each worker sends two packs to every other. The *early* one leaves during forward with an input factor,
// or is empty. The *late* one leaves beside the roll call with all the pairs, less the input that went early.
// A GPU learns only later whether that input has changed, so it packs a *spare* copy last, and mostly drops it again.
// The rebuild takes the pairs in the order of the workers and of their pushes, however they travelled.
//
// Under a limit, a worker with too much multiplies its factors out at once, and says so in the roll call. The step is
// then a *dense step*: the other workers multiply theirs out after the roll call, and any packs have left in vain. So
// for some steps after it, the workers are *wary*: they send no early pack, and the late one awaits the roll call.
#include <algorithm>

#include "core/base/serialize.h"
#include "core/math/tensor_view.h"
#include "sfb/sfb.h"
#include "sfb/tensor_pack.h"

namespace poseidon {
namespace {

/// The parts of a round. The packs' messages have their owner's number in higher bits, and so have none of
/// `dense_part`.
enum Part : std::uint32_t { early_part, late_part, second_roll_call_part, dense_part = 1U << 31 };

constexpr int wary_steps = 16;

/// What a worker says in the roll call.
struct Manifest {
  static constexpr std::int64_t no_pair = -1;

  bool has_dense = false;
  bool forbids_tf32 = false;
  /// The pair whose input is the spare, or without one is in the early pack.
  std::int64_t early_pair = no_pair;
  ConstBytes late_layout;
  ConstBytes dense_metadata;

  static auto fields(auto& self) {
    return std::tie(self.has_dense, self.forbids_tf32, self.early_pair, self.late_layout, self.dense_metadata);
  }
};

class FactorScheme final : public Scheme {
 public:
  explicit FactorScheme(const SchemeContext& context)
      : workers_(context.workers),
        device_(context.device),
        kind_(context.factors),
        most_bytes_(context.most_factor_bytes),
        dense_(context.dense->make({workers_, context.servers, context.config, device_})),
        verdict_(device_.pinned_memory()) {
    for (int worker = 0; worker < workers_.size(); ++worker) {
      early_.emplace_back(device_);
      late_.emplace_back(device_);
    }
  }

  std::optional<Task> stage_input(const ConstTensor& input, const MessageId& id, Priority priority) override {
    const std::size_t pair_bytes = input.size_bytes() + input.shape.front() * output_row_bytes_;
    if (has_early_input_ || is_wary() || exceeds_limit(pair_bytes)) return std::nullopt;
    has_early_input_ = true;
    early_[workers_.me()].pack({&input, 1});
    return exchange_early(id, priority);
  }

  void stage(const Gradient& given) override {
    const Gradient gradient = within_limit(given);
    buffer_ = gradient.buffer;
    has_dense_ = gradient.has_dense;
    forbids_tf32_ = !gradient.allow_tf32 && !gradient.factors.empty();
    early_pair_ = find_early_pair(gradient.factors);
    std::vector<ConstTensor> tensors;
    for (std::int64_t pair = 0; pair < std::ssize(gradient.factors); ++pair) {
      if (pair != early_pair_) tensors.push_back(gradient.factors[pair].input);
      tensors.push_back(gradient.factors[pair].output_gradient);
    }
    if (early_pair_ != Manifest::no_pair && device_.is_gpu()) tensors.push_back(gradient.factors[early_pair_].input);
    if (!has_early_input_) early_[workers_.me()].pack({});
    late_[workers_.me()].pack(tensors);
    dense_->stage({gradient.buffer, gradient.has_dense});
  }

  ByteString metadata() override {
    TensorPack& late = late_[workers_.me()];
    if (early_pair_ != Manifest::no_pair && has_spare(late) && *input_differs_ == 0) late.drop_last();
    const ByteString late_layout = late.layout();
    const ByteString dense_metadata = dense_->metadata();
    return serialize(Manifest{has_dense_, forbids_tf32_, early_pair_, late_layout, dense_metadata});
  }

  [[nodiscard]] bool starts_ahead() const override { return !is_wary(); }

  Task exchange(const Round& round) override {
    Executor& executor = workers_.transport().executor();
    Gate read;
    std::vector<ConstBytes> late_layouts;
    const Layouts layouts{read, late_layouts};
    Latch done;
    const auto send_late_packs = [&] {
      const MessageId id = round.id.plus(late_part);
      executor.spawn(allgather_packs(workers_, device_, id, round.priority, late_, layouts, bytes_sent_), done);
    };
    read.shut();
    if (!is_wary() && !has_early_input_) executor.spawn(exchange_early(round.id, round.priority), done);
    if (!is_wary()) send_late_packs();

    co_await round.roll_call;
    dense_round_ = round;
    dense_round_.id = round.id.plus(dense_part);
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const auto manifest = deserialize<Manifest>(round.metadata[worker]);
      if (!manifest.has_dense) dense_round_.weights[worker] = 0;
      dense_round_.metadata[worker] = manifest.dense_metadata;
      late_layouts.push_back(manifest.late_layout);
    }
    read.open();
    is_dense_step_ = most_bytes_ && dense_round_.anyone_contributes();
    if (is_wary() && !is_dense_step_) send_late_packs();
    if (is_dense_step_ && dense_round_.weights != round.weights) co_await multiply_out(round);
    executor.spawn(dense_->exchange(dense_round_), done);
    co_await done;
  }

  void finish(const Round& round) override {
    has_early_input_ = false;
    wary_steps_left_ = is_dense_step_ ? wary_steps : std::max(0, wary_steps_left_ - 1);
    dense_->finish(dense_round_);
    if (is_dense_step_ || !round.anyone_contributes()) return;
    std::vector<ScaledFactors> pairs;
    bool allow_tf32 = true;
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const auto manifest = deserialize<Manifest>(round.metadata[worker]);
      allow_tf32 &= !manifest.forbids_tf32;
      add_pairs(worker, manifest.early_pair, round.weights[worker] / round.divisor, pairs);
    }
    device_.rebuild(kind_, pairs, buffer_, /*add=*/dense_round_.anyone_contributes(), allow_tf32);
  }

  [[nodiscard]] std::uint64_t bytes_sent() const override { return bytes_sent_ + dense_->bytes_sent(); }

 private:
  /// It is the same on all workers.
  [[nodiscard]] bool is_wary() const { return wary_steps_left_ > 0; }

  /// Of a pack that has an early pair.
  static bool has_spare(const TensorPack& late) { return late.tensors().size() % 2 == 0; }

  [[nodiscard]] bool exceeds_limit(std::size_t size_bytes) const {
    return most_bytes_ && static_cast<double>(size_bytes) > *most_bytes_;
  }

  /// The gradient as it is, or with its factors multiplied out if it makes this a dense step.
  Gradient within_limit(const Gradient& gradient) {
    std::size_t size_bytes = 0;
    for (const auto& [x, dy] : gradient.factors) {
      size_bytes += x.size_bytes() + dy.size_bytes();
      if (kind_ != FactorKind::tied || is_floating(x.dtype)) output_row_bytes_ = dy.shape.back() * size_of(dy.dtype);
    }
    if (!exceeds_limit(size_bytes) && !(most_bytes_ && gradient.has_dense)) return gradient;
    make_dense(device_, kind_, gradient);
    return {gradient.buffer};
  }

  void add_pairs(int worker, std::int64_t early_pair, double scale, std::vector<ScaledFactors>& pairs) const {
    const std::vector<Tensor>& late = late_[worker].tensors();
    auto next = late.begin();
    for (std::int64_t pair = 0; pair < (std::ssize(late) + 1) / 2; ++pair) {
      const Tensor& x = pair != early_pair         ? *next++
                        : has_spare(late_[worker]) ? late.back()
                                                   : early_[worker].tensors().front();
      pairs.push_back({{x, *next++}, scale});
    }
  }

  /// In a dense step for which some worker has packed factors. A second roll call says that their products are there.
  Task multiply_out(const Round& round) {
    const int me = workers_.me();
    ByteString mine;
    if (dense_round_.weights[me] != round.weights[me]) {
      std::vector<ScaledFactors> pairs;
      add_pairs(me, early_pair_, 1, pairs);
      Task product =
          device_.rebuild_aside(workers_.transport().executor(), kind_, std::move(pairs), buffer_, !forbids_tf32_);
      co_await product;
      dense_->stage({buffer_});
      mine = dense_->metadata();
    }
    Task roll_call = workers_.allgather(round.id.plus(second_roll_call_part), std::move(mine), second_metadata_);
    co_await roll_call;
    for (int worker = 0; worker < workers_.size(); ++worker) {
      if (dense_round_.weights[worker] != round.weights[worker])
        dense_round_.metadata[worker] = second_metadata_[worker];
    }
    dense_round_.weights = round.weights;
  }

  /// From the back, since backward comes last to the use that forward came to first. A GPU takes the first that fits.
  std::int64_t find_early_pair(const std::vector<Factors>& pairs) {
    for (std::int64_t pair = std::ssize(pairs) - 1; has_early_input_ && pair >= 0; --pair) {
      const ConstTensor& x = pairs[pair].input;
      const ConstTensor early = early_[workers_.me()].tensors().front();
      if (x.dtype != early.dtype || x.shape != early.shape) continue;
      device_.compare(bytes_of(x), bytes_of(early), input_differs_);
      if (device_.is_gpu() || *input_differs_ == 0) return pair;
    }
    return Manifest::no_pair;
  }

  /// Unless the workers are wary, it runs once a step: from `stage_input`, or else from `exchange`.
  Task exchange_early(MessageId id, Priority priority) {
    Gate heard;
    std::vector<ByteString> answers;
    std::vector<ConstBytes> early_layouts;
    const Layouts layouts{heard, early_layouts};
    Latch done;
    heard.shut();
    workers_.transport().executor().spawn(
        allgather_packs(workers_, device_, id.plus(early_part), priority, early_, layouts, bytes_sent_), done);
    Task roll_call = workers_.allgather(id.plus(early_part), early_[workers_.me()].layout(), answers);
    co_await roll_call;
    early_layouts.assign(answers.begin(), answers.end());
    heard.open();
    co_await done;
  }

  const Communicator& workers_;
  Device& device_;
  FactorKind kind_;
  std::optional<double> most_bytes_;
  std::unique_ptr<Scheme> dense_;
  Round dense_round_;
  std::vector<ByteString> second_metadata_;
  bool is_dense_step_ = false;
  int wary_steps_left_ = 0;
  std::size_t output_row_bytes_ = 0;  ///< Of the last dy; for a tied weight, of its head's.
  Tensor buffer_;
  bool has_dense_ = false;
  bool forbids_tf32_ = false;
  bool has_early_input_ = false;
  std::int64_t early_pair_ = Manifest::no_pair;
  Buffer verdict_;
  std::uint64_t* input_differs_ = verdict_.resize_for<std::uint64_t>(1);
  std::vector<TensorPack> early_;  ///< One a worker.
  std::vector<TensorPack> late_;
};

}  // namespace

std::unique_ptr<Scheme> make_factor_scheme(const SchemeContext& context) { return make_scheme<FactorScheme>(context); }

}  // namespace poseidon
