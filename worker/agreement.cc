#include "worker/agreement.h"

#include <cstdint>
#include <sstream>

#include "worker/base/fail.h"

namespace worker {

std::vector<std::int64_t> from_every_worker(poseidon::Session& session, std::int64_t mine) {
  std::vector<std::int64_t> all(session.size());
  session.allgather({&mine, {1}}, {all.data(), {session.size()}});
  return all;
}

void require_agreement(poseidon::Session& session, std::string facts) {
  std::int64_t length = std::ssize(facts);
  session.allreduce({&length, {1}}, poseidon::Reduction::max);
  facts.resize(length, '\n');
  std::string all(length * session.size(), '\n');
  session.allgather({facts.data(), poseidon::DType::uint8, {length}},
                    {all.data(), poseidon::DType::uint8, {std::ssize(all)}});

  for (int rank = 1; rank < session.size(); ++rank) {
    std::istringstream chief(all.substr(0, length));
    std::istringstream other(all.substr(rank * length, length));
    for (std::string expected, found; std::getline(chief, expected) && std::getline(other, found);) {
      if (expected != found) {
        fail("worker 0 has {}, but worker {} has {}; give every worker the same flags and files", expected, rank,
             found);
      }
    }
  }
}

}  // namespace worker
