#include "core/device/device.h"

#include <algorithm>

namespace poseidon {
namespace {

constexpr std::size_t piece_bytes = 4 * mebibyte;
constexpr std::size_t pieces_on_host = 4;

/// Every worker takes the pieces in one order, so the first that is not finished is on every host.
Task lend_in_turn(Device& device, const std::vector<Bytes>& pieces, std::size_t& next, Access access,
                  const std::function<Task(std::uint64_t, Bytes)>& use) {
  while (next < pieces.size()) {
    const std::uint64_t number = next++;
    Task loan =
        device.on_host(pieces[number], access, [&use, number](Bytes piece) { return use(number << 32, piece); });
    co_await loan;
  }
}

}  // namespace

void make_dense(Device& device, FactorKind kind, const Gradient& gradient) {
  if (gradient.factors.empty()) return;
  std::vector<ScaledFactors> pairs;
  pairs.reserve(gradient.factors.size());
  for (const Factors& factors : gradient.factors) pairs.push_back({factors});
  device.rebuild(kind, pairs, gradient.buffer, gradient.has_dense, gradient.allow_tf32);
}

Task in_pieces(Executor& executor, Device& device, std::vector<Bytes> buffers, Access access,
               std::function<Task(std::uint64_t, Bytes)> use) {
  std::vector<Bytes> pieces;
  for (Bytes rest : buffers) {
    for (; !rest.empty(); rest = rest.subspan(pieces.back().size())) {
      pieces.push_back(device.is_gpu() ? rest.first(std::min(piece_bytes, rest.size())) : rest);
    }
  }
  std::size_t next = 0;
  Latch done;
  const std::size_t lanes = device.is_gpu() ? std::min(pieces_on_host, pieces.size()) : pieces.size();
  for (std::size_t lane = 0; lane < lanes; ++lane)
    executor.spawn(lend_in_turn(device, pieces, next, access, use), done);
  co_await done;
}

}  // namespace poseidon
