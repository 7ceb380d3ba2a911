#include "allreduce/allreduce.h"

#include <cstring>

#include "allreduce/algorithms.h"
#include "core/factors.h"
#include "core/tensor_view.h"

namespace poseidon {
namespace {

class AllreduceScheme final : public Scheme {
 public:
  AllreduceScheme(const Communicator& workers, FactorKind kind) : workers_(workers), kind_(kind) {}

  Note stage(const Gradient& gradient) override {
    make_dense(kind_, gradient);
    values_ = gradient.buffer;
    if (!rides_in_roll_call() || (!gradient.has_dense && gradient.factors.empty())) return {};
    const Bytes bytes = bytes_of(values_);
    bytes_sent_ += bytes.size() * (workers_.size() - 1);
    return {bytes.begin(), bytes.end()};
  }

  Task exchange(const Round& round) override {
    if (!round.anyone_contributes() || workers_.size() == 1) co_return;
    if (rides_in_roll_call()) {
      sum_notes(round);
    } else if (is_half(values_.dtype)) {
      co_await direct_allreduce(workers_, round, values_, bytes_sent_);
    } else {
      co_await ring_allreduce(workers_, round, values_, bytes_sent_);
    }
  }

  [[nodiscard]] std::uint64_t bytes_sent() const override { return bytes_sent_; }

 private:
  /// So few values cost latency alone, and the roll call has already paid for that.
  [[nodiscard]] bool rides_in_roll_call() const {
    return workers_.size() > 1 && values_.size_bytes() * (workers_.size() - 1) <= roll_call_bytes;
  }

  void sum_notes(const Round& round) const {
    std::vector<Note> aligned;
    std::vector<Term> terms;
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const Note& values = aligned.emplace_back(round.notes[worker].begin(), round.notes[worker].end());
      terms.push_back({values.data(), round.weights[worker]});
    }
    combine(round.operation, values_.dtype, terms, round.divisor, bytes_of(values_));
  }

  const Communicator& workers_;
  FactorKind kind_;
  Tensor values_;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace

std::unique_ptr<Scheme> make_allreduce_scheme(const Communicator& workers, FactorKind kind) {
  return std::make_unique<AllreduceScheme>(workers, kind);
}

}  // namespace poseidon
