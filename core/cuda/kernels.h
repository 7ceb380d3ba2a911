// Poseidon's own GPU code. Each call queues its work on the stream. No result depends on the order of the threads.
#pragma once

#include <cuda_runtime_api.h>
#include <poseidon/tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace poseidon::cuda {

/// Values on the GPU, of any floating-point type.
struct Source {
  const void* data;
  DType dtype;
};

struct Target {
  void* data;
  DType dtype;
};

/// to = from · multiplier / divisor, in float64 if `to` is, and else in float32. Indices are only copied, to int64.
void scale(cudaStream_t stream, Source from, Target to, std::size_t count, double multiplier, double divisor);

/// Sets `differs` to 1 unless the bytes are equal.
void compare(cudaStream_t stream, const void* a, const void* b, std::size_t size_bytes, std::uint64_t* differs);

/// A model has hundreds of small tensors, so one kernel takes many of these.
struct Run {
  const void* from;
  void* to;
  std::size_t size_bytes;
};

void copy_runs(cudaStream_t stream, const std::vector<Run>& runs);

/// Adds each run's checksum to the 64-bit word at `to`. It does not depend on the bytes' alignment.
void add_checksums(cudaStream_t stream, const std::vector<Run>& runs);

/// A *key* has a table's row in its upper half, and in its lower half the *position* of the factor row to add to it.
/// So sorting keys brings each row's terms together, in their order. Both must be below this.
constexpr std::int64_t key_limit = 0xffffffff;

/// Writes `keys[first + k]` for each of `count` indices, which are int32 or int64. One that is not in the table, and
/// so is not 0, goes to `bad_index`.
void make_keys(cudaStream_t stream, Source indices, std::size_t count, std::size_t first, std::int64_t table_rows,
               std::uint64_t* keys, std::int64_t* bad_index);

/// Uses both arrays, and returns the one that holds the sorted keys.
const std::uint64_t* sort_keys(cudaStream_t stream, std::uint64_t* keys, std::uint64_t* spare, std::size_t count);

/// Adds the row of `terms` at each sorted key's position to the key's row of `table`, in an order that follows from
/// the keys alone. `terms` is in the type of the sums, and is overwritten.
void add_rows(cudaStream_t stream, const std::uint64_t* keys, std::size_t count, Target terms, Target table,
              std::size_t width);

}  // namespace poseidon::cuda
