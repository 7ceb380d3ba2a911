// The values are cut into P *chunks*. Chunk c starts at ring position c and makes 2(P-1) *hops* to the right. In the
// first P-1, the receiver adds its own values, and the last to do so divides. In the others the result is copied.
//
// So in hop h the worker at position p sends chunk p-h, and receives chunk p-h-1, which it sends on in hop h+1. All
// hops are posted at once, and each fragment that comes releases the same stretch of the next hop: the pipeline is as
// fine as the fragments, and needs no memory of its own.
#include <array>

#include "allreduce/algorithms.h"
#include "core/math/tensor_view.h"

namespace poseidon {

Task ring_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent) {
  if (round.is_void()) co_return;
  Transport& transport = workers.transport();
  const int size = workers.size();
  const int hops = 2 * (size - 1);
  const int position = workers.ring_position();
  const int left = workers.left();
  const int right_peer = workers.peer(workers.right());
  const auto chunk_sent_in = [&](int hop) {
    return bytes_of(values, even_part(values.count(), size, (position - hop + 2 * size) % size));
  };

  Latch done;
  // Later hops are posted first, and so leave first: a fragment goes on while it is still in the cache.
  for (int hop = hops - 1; hop >= 0; --hop) {
    const Bytes chunk = chunk_sent_in(hop);
    const std::size_t released_bytes = hop == 0 ? chunk.size() : 0;
    transport.send(eager(Outgoing{right_peer, round.id.plus(hop), chunk, round.priority, released_bytes}), done);
    bytes_sent += chunk.size();
  }
  // The first hop has raw values, so only their receiver needs the weights.
  co_await round.roll_call;
  if (round.is_void()) co_return;
  for (int hop = 0; hop < hops; ++hop) {
    const Bytes chunk = chunk_sent_in(hop + 1);
    const bool adds = hop < size - 1;
    const auto on_fragment = [&, hop, chunk, adds](std::size_t offset, ConstBytes fragment) {
      if (adds) {
        // The first hop brings a worker's values as they are, and the later ones a sum that is already weighted.
        const Bytes mine = chunk.subspan(offset, fragment.size());
        const std::array<Term, 2> terms{Term{fragment.data(), hop == 0 ? round.weights[left] : 1},
                                        Term{mine.data(), round.weights[workers.me()]}};
        combine(round.operation, values.dtype, terms, hop == size - 2 ? round.divisor : 1, mine);
      }
      if (hop + 1 < hops) transport.release(right_peer, round.id.plus(hop + 1), offset + fragment.size());
    };
    std::byte* const into = adds ? nullptr : chunk.data();
    transport.receive(eager(Incoming{workers.peer(left), round.id.plus(hop), chunk.size(), into, on_fragment}), done);
  }
  co_await done;
}

}  // namespace poseidon
