// What a collective of the NCCL double does once its stream comes to it. The ranks' n-th calls meet in letter n.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/base/bytes.h"
#include "tests/gpu/doubles/inbox.h"

namespace poseidon::doubles {

enum class Kind : std::uint8_t { allreduce, reduce_scatter, allgather, broadcast };

const char* function_of(Kind kind);

struct Collective {
  Kind kind = Kind::allreduce;
  std::size_t count = 0;
  /// An ncclDataType_t.
  int type = 0;
  int root = 0;
  /// Sums are of float32 or float64, which this tells apart.
  std::size_t value_bytes = 1;
  std::uint64_t number = 0;
  /// As the host reaches them.
  ConstBytes sent{};
  Bytes received{};
};

void post(const Collective& collective, const Inbox& inbox);

/// All its letters must have come. Returns how the ranks' calls differ, or nothing if they match.
std::string finish(const Collective& collective, const Inbox& inbox, int rank, int ranks);

}  // namespace poseidon::doubles
