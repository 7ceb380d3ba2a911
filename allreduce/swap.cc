#include <array>

#include "allreduce/algorithms.h"
#include "core/math/tensor_view.h"

namespace poseidon {

Task swap_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent) {
  if (round.is_void()) co_return;
  Transport& transport = workers.transport();
  const int other = 1 - workers.me();
  // Such small messages need no grant, so they have all left before the sums overwrite them.
  const std::size_t parts = (values.size_bytes() + network_fragment_bytes - 1) / network_fragment_bytes;
  const auto part_of = [&](std::size_t part) { return bytes_of(values, even_part(values.count(), parts, part)); };
  Latch done;
  for (std::size_t part = 0; part < parts; ++part) {
    transport.send(eager(Outgoing{workers.peer(other), round.id.plus(part), part_of(part), round.priority}), done);
  }
  bytes_sent += values.size_bytes();
  co_await done;
  co_await round.roll_call;
  if (round.is_void()) co_return;

  for (std::size_t part = 0; part < parts; ++part) {
    const auto add = [&, own = part_of(part)](std::size_t offset, ConstBytes fragment) {
      const Bytes sum = own.subspan(offset, fragment.size());
      std::array terms{Term{sum.data(), round.weights[workers.me()]}, Term{fragment.data(), round.weights[other]}};
      if (other == 0) std::swap(terms[0], terms[1]);
      combine(round.operation, values.dtype, terms, round.divisor, sum);
    };
    transport.receive(eager(Incoming{workers.peer(other), round.id.plus(part), part_of(part).size(), nullptr, add}),
                      done);
  }
  co_await done;
}

}  // namespace poseidon
