// In a step each worker sends two parcels to every other. The *early* one leaves during forward with an input factor,
// or is empty. The *late* one leaves after the roll call with all the pairs, less the input that went early.
// The rebuild takes the pairs in the order of the workers and of their pushes, however they travelled.
#include "sfb/sfb.h"

#include <algorithm>

#include "core/factors.h"
#include "core/tensor_view.h"
#include "sfb/parcel.h"

namespace poseidon {
namespace {

/// The parts of a round.
enum Part : std::uint8_t { early_part, late_part, dense_part };

/// What a worker says in the roll call.
struct Manifest {
  static constexpr std::int64_t no_pair = -1;

  bool has_dense = false;
  /// The pair whose input is in the early parcel.
  std::int64_t early_pair = no_pair;
  ConstBytes late_label;
  ConstBytes dense_note;

  [[nodiscard]] Note encode() const {
    Note note;
    write(note, has_dense);
    write(note, early_pair);
    write_bytes(note, late_label);
    write_bytes(note, dense_note);
    return note;
  }

  static Manifest decode(ConstBytes note) {
    NoteReader reader(note);
    return {reader.read<bool>(), reader.read<std::int64_t>(), reader.read_bytes(), reader.read_bytes()};
  }
};

bool same_contents(const ConstTensor& a, const ConstTensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape && text_of(bytes_of(a)) == text_of(bytes_of(b));
}

class SfbScheme final : public Scheme {
 public:
  SfbScheme(const Communicator& workers, FactorKind kind, std::unique_ptr<Scheme> dense)
      : workers_(workers), kind_(kind), dense_(std::move(dense)), early_(workers.size()), late_(workers.size()) {}

  std::optional<Task> stage_input(const ConstTensor& input, const MessageId& id, Priority priority) override {
    if (has_early_input_) return std::nullopt;
    has_early_input_ = true;
    early_[workers_.me()].pack({&input, 1});
    return exchange_early(id, priority);
  }

  Note stage(const Gradient& gradient) override {
    buffer_ = gradient.buffer;
    Manifest manifest;
    std::vector<ConstTensor> tensors;
    for (std::size_t pair = 0; pair < gradient.factors.size(); ++pair) {
      const auto& [x, dy] = gradient.factors[pair];
      if (has_early_input_ && manifest.early_pair == Manifest::no_pair &&
          same_contents(x, early_[workers_.me()].tensors().front())) {
        manifest.early_pair = static_cast<std::int64_t>(pair);
      } else {
        tensors.push_back(x);
      }
      tensors.push_back(dy);
    }
    if (!has_early_input_) early_[workers_.me()].pack({});
    late_[workers_.me()].pack(tensors);

    const Note late_label = late_[workers_.me()].label();
    const Note dense_note = dense_->stage({gradient.buffer, gradient.has_dense});
    manifest.has_dense = gradient.has_dense;
    manifest.late_label = late_label;
    manifest.dense_note = dense_note;
    return manifest.encode();
  }

  Task exchange(const Round& round) override {
    Executor& executor = workers_.transport().executor();
    Latch done;
    if (!has_early_input_) executor.spawn(exchange_early(round.id, round.priority), done);
    dense_round_ = round;
    dense_round_.id = round.id.plus(dense_part);
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const Manifest manifest = Manifest::decode(round.notes[worker]);
      if (!manifest.has_dense) dense_round_.weights[worker] = 0;
      dense_round_.notes[worker] = manifest.dense_note;
      if (worker == workers_.me()) continue;
      send(late_, worker, round.id.plus(late_part), round.priority, done);
      receive(late_, worker, round.id.plus(late_part), manifest.late_label, done);
    }
    executor.spawn(dense_->exchange(dense_round_), done);
    co_await done;
  }

  void finish(const Round& round) override {
    has_early_input_ = false;
    dense_->finish(dense_round_);
    if (!round.anyone_contributes()) return;
    std::vector<ScaledFactors> pairs;
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const std::int64_t early_pair = Manifest::decode(round.notes[worker]).early_pair;
      const std::vector<Tensor>& late = late_[worker].tensors();
      auto next = late.begin();
      for (std::int64_t pair = 0; next != late.end(); ++pair) {
        const Tensor& x = pair == early_pair ? early_[worker].tensors().front() : *next++;
        pairs.push_back({{x, *next++}, round.weights[worker] / round.divisor});
      }
    }
    rebuild(kind_, pairs, buffer_, /*add=*/dense_round_.anyone_contributes());
  }

  [[nodiscard]] std::uint64_t bytes_sent() const override { return bytes_sent_ + dense_->bytes_sent(); }

 private:
  void send(const std::vector<Parcel>& parcels, int worker, const MessageId& id, Priority priority, Latch& done) {
    const Bytes mine = parcels[workers_.me()].bytes();
    workers_.transport().send({workers_.peer(worker), id, mine, priority}, done);
    bytes_sent_ += mine.size();
  }

  void receive(std::vector<Parcel>& parcels, int worker, const MessageId& id, ConstBytes label, Latch& done) {
    Parcel& theirs = parcels[worker];
    theirs.prepare(label);
    workers_.transport().receive({workers_.peer(worker), id, theirs.bytes().size(), theirs.bytes().data()}, done);
  }

  /// Runs once a step, from `stage_input` or else from `exchange`.
  Task exchange_early(MessageId id, Priority priority) {
    Latch done;
    for (int worker = 0; worker < workers_.size(); ++worker) {
      if (worker == workers_.me()) continue;
      workers_.transport().executor().spawn(swap_early(worker, id.plus(early_part), priority), done);
    }
    co_await done;
  }

  Task swap_early(int worker, MessageId id, Priority priority) {
    Note label;
    Latch label_came;
    Latch done;
    workers_.transport().post(workers_.peer(worker), id, early_[workers_.me()].label());
    workers_.transport().expect(workers_.peer(worker), id, label, label_came);
    send(early_, worker, id, priority, done);
    co_await label_came;
    receive(early_, worker, id, label, done);
    co_await done;
  }

  const Communicator& workers_;
  FactorKind kind_;
  std::unique_ptr<Scheme> dense_;
  Round dense_round_;
  Tensor buffer_;
  bool has_early_input_ = false;
  std::vector<Parcel> early_;  ///< One a worker.
  std::vector<Parcel> late_;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace

std::unique_ptr<Scheme> make_sfb_scheme(const Communicator& workers, FactorKind kind, std::unique_ptr<Scheme> dense) {
  return std::make_unique<SfbScheme>(workers, kind, std::move(dense));
}

}  // namespace poseidon
