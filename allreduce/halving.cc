// Recursive halving and doubling. In each step of the first half, a worker gives a partner one half of what it still
// holds, and adds the partner's values to the other. The second half retraces the steps with the results. Partners are
// first the nearest in the ring, so the largest messages stay within a host.
//
// That needs a power of two of workers. So some first hand all their values to a neighbour, and sit the rest out.
#include <array>
#include <bit>
#include <optional>

#include "allreduce/algorithms.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

class Halving {
 public:
  Halving(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent)
      : workers_(workers), round_(round), values_(std::move(values)), bytes_sent_(bytes_sent) {}

  Task run() {
    const int position = workers_.ring_position();
    const bool is_paired = position < 2 * spare_;
    const Range all{0, values_.count()};
    if (is_paired && position % 2 == 1) {
      co_await trade(workers_.left(), 0, all, all);
      co_return;
    }
    if (is_paired) co_await trade(workers_.right(), 0, {}, all, Adding{/*is_raw=*/true, /*theirs_are_raw=*/true});

    const int seat = is_paired ? position / 2 : position - spare_;
    struct Step {
      int partner;
      Range given;
      Range kept;
    };
    std::vector<Step> steps;
    for (int distance = 1; distance < seats_; distance *= 2) {
      const Range held = steps.empty() ? all : steps.back().kept;
      const std::size_t middle = held.begin + held.size() / 2;
      Step step{in_seat(seat ^ distance), {held.begin, middle}, {middle, held.end}};
      if ((seat & distance) == 0) std::swap(step.given, step.kept);
      const Adding adding{.is_raw = distance == 1 && !is_paired,
                          .theirs_are_raw = distance == 1 && (seat ^ distance) >= spare_,
                          .is_last = 2 * distance == seats_};
      co_await trade(step.partner, 0, step.given, step.kept, adding);
      steps.push_back(step);
    }
    for (; !steps.empty(); steps.pop_back()) {
      co_await trade(steps.back().partner, 1, steps.back().kept, steps.back().given);
    }
    if (is_paired) co_await trade(workers_.right(), 0, all, {});
  }

 private:
  /// Raw values are a worker's own, and still need its weight.
  struct Adding {
    bool is_raw = false;
    bool theirs_are_raw = false;
    bool is_last = false;
  };

  [[nodiscard]] int in_seat(int seat) const { return workers_.in_ring(seat < spare_ ? 2 * seat : seat + spare_); }

  /// Without `adding`, what comes replaces the values.
  Task trade(int partner, std::uint64_t part, Range out, Range in, std::optional<Adding> adding = {}) {
    if (round_.is_void()) co_return;
    Transport& transport = workers_.transport();
    const MessageId id = round_.id.plus(part);
    Latch done;
    transport.send(eager(Outgoing{workers_.peer(partner), id, bytes_of(values_, out), round_.priority}), done);
    bytes_sent_ += bytes_of(values_, out).size();
    co_await round_.roll_call;
    if (round_.is_void()) co_return;

    const Bytes own = bytes_of(values_, in);
    Incoming incoming{workers_.peer(partner), id, own.size(), adding ? nullptr : own.data()};
    if (adding) {
      incoming.on_fragment = [&, how = *adding](std::size_t offset, ConstBytes fragment) {
        const Bytes sum = own.subspan(offset, fragment.size());
        const std::array terms{Term{fragment.data(), how.theirs_are_raw ? round_.weights[partner] : 1},
                               Term{sum.data(), how.is_raw ? round_.weights[workers_.me()] : 1}};
        combine(round_.operation, values_.dtype, terms, how.is_last ? round_.divisor : 1, sum);
      };
    }
    transport.receive(eager(std::move(incoming)), done);
    co_await done;
  }

  const Communicator& workers_;
  const Round& round_;
  Tensor values_;
  std::uint64_t& bytes_sent_;
  int seats_ = static_cast<int>(std::bit_floor(static_cast<unsigned>(workers_.size())));
  int spare_ = workers_.size() - seats_;
};

}  // namespace

Task halving_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent) {
  Buffer wide;
  Tensor sums = values;
  if (is_half(values.dtype)) {
    sums = Tensor(wide.resize_for<float>(values.count()), DType::float32, values.shape);
    convert(values.dtype, values.data, sums.dtype, sums.data, values.count());
  }
  Halving halving(workers, round, sums, bytes_sent);
  co_await halving.run();
  if (sums.data != values.data && !round.is_void()) {
    convert(sums.dtype, sums.data, values.dtype, values.data, values.count());
  }
}

}  // namespace poseidon
