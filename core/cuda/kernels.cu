#include <algorithm>
#include <utility>

#include "core/cuda/batch.cuh"
#include "core/cuda/kernels.h"
#include "core/cuda/values.cuh"

namespace poseidon::cuda {
namespace {

template <class Wide>
struct Scale {
  Source from;
  Target to;
  Wide multiplier;
  Wide divisor;

  __device__ void operator()(std::size_t index) const {
    store(to, index, load<Wide>(from.data, from.dtype, index) * multiplier / divisor);
  }
};

__device__ std::int64_t load_index(Source indices, std::size_t k) {
  if (indices.dtype == DType::int32) return static_cast<const std::int32_t*>(indices.data)[k];
  return static_cast<const std::int64_t*>(indices.data)[k];
}

struct CopyIndices {
  Source from;
  Target to;

  __device__ void operator()(std::size_t k) const { static_cast<std::int64_t*>(to.data)[k] = load_index(from, k); }
};

/// Bytes as 32-bit words, of which the last is padded with zeros.
struct Words {
  const unsigned char* bytes;
  std::size_t size_bytes;

  [[nodiscard]] __host__ __device__ std::size_t count() const { return (size_bytes + 3) / 4; }

  __device__ std::uint32_t operator[](std::size_t index) const {
    const unsigned char* first = bytes + 4 * index;
    const std::size_t left = size_bytes - 4 * index;
    if (left >= 4 && reinterpret_cast<std::uintptr_t>(first) % 4 == 0) {
      return *reinterpret_cast<const std::uint32_t*>(first);
    }
    std::uint32_t word = 0;
    for (std::size_t byte = 0; byte < 4 && byte < left; ++byte) word |= std::uint32_t{first[byte]} << (8 * byte);
    return word;
  }
};

Words words_of(const void* data, std::size_t size_bytes) {
  return {static_cast<const unsigned char*>(data), size_bytes};
}

/// These two end in a write to one word, so few threads take many words each.
std::size_t threads_for(const Words& words) { return std::min<std::size_t>((words.count() + 15) / 16, 65536); }

struct Compare {
  Words a;
  Words b;
  std::size_t threads;
  std::uint64_t* differs;

  __device__ void operator()(std::size_t thread) const {
    std::uint32_t difference = 0;
    for (std::size_t index = thread; index < a.count(); index += threads) difference |= a[index] ^ b[index];
    if (difference != 0) *differs = 1;
  }
};

struct Checksum {
  static std::size_t threads_of(const Run& run) { return threads_for(words_of(run.from, run.size_bytes)); }

  /// One to one, and every bit of the input reaches every bit of the output. The constants are SplitMix64's.
  static __device__ std::uint64_t scramble(std::uint64_t value) {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
  }

  __device__ void operator()(Run run, std::size_t thread, std::size_t threads) const {
    const Words words{static_cast<const unsigned char*>(run.from), run.size_bytes};
    std::uint64_t mine = 0;
    for (std::size_t index = thread; index < words.count(); index += threads) {
      mine += scramble((index + 1) * 0x9e3779b97f4a7c15 + words[index]);
    }
    atomic_add(static_cast<std::uint64_t*>(run.to), mine);
  }
};

struct CopyBytes {
  static std::size_t threads_of(const Run& run) { return (run.size_bytes + 63) / 64; }

  template <class Unit>
  static __device__ void in_units(Run run, std::size_t thread, std::size_t threads) {
    for (std::size_t index = thread; index < run.size_bytes / sizeof(Unit); index += threads) {
      static_cast<Unit*>(run.to)[index] = static_cast<const Unit*>(run.from)[index];
    }
  }

  __device__ void operator()(Run run, std::size_t thread, std::size_t threads) const {
    const std::size_t low_bits =
        reinterpret_cast<std::uintptr_t>(run.from) | reinterpret_cast<std::uintptr_t>(run.to) | run.size_bytes;
    if (low_bits % sizeof(uint4) == 0) return in_units<uint4>(run, thread, threads);
    if (low_bits % sizeof(std::uint32_t) == 0) return in_units<std::uint32_t>(run, thread, threads);
    in_units<unsigned char>(run, thread, threads);
  }
};

constexpr std::uint64_t no_row = key_limit;
__device__ std::uint64_t row_of(std::uint64_t key) { return key >> 32; }
__device__ std::uint64_t position_of(std::uint64_t key) { return key & 0xffffffff; }

struct MakeKeys {
  Source indices;
  std::size_t first;
  std::int64_t table_rows;
  std::uint64_t* keys;
  std::int64_t* bad_index;

  __device__ void operator()(std::size_t k) const {
    const std::int64_t index = load_index(indices, k);
    const bool fits = index >= 0 && index < table_rows;
    if (!fits) *bad_index = index;
    keys[first + k] = (fits ? static_cast<std::uint64_t>(index) : no_row) << 32 | (first + k);
  }
};

/// Merges sorted runs in pairs. No two keys are equal, so each finds its place by counting the lower ones in the other.
struct Merge {
  const std::uint64_t* from;
  std::uint64_t* to;
  std::size_t count;
  std::size_t run;

  __device__ void operator()(std::size_t index) const {
    const std::size_t pair = index / (2 * run) * (2 * run);
    const std::size_t other = (index / run ^ 1) * run;
    std::size_t low = other;
    for (std::size_t high = other + run < count ? other + run : count; low < high;) {
      const std::size_t middle = (low + high) / 2;
      if (from[middle] < from[index]) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    to[pair + index % run + (low - other)] = from[index];
  }
};

/// A padding token can have most of the keys, and one thread would take long over them. So the keys are cut into
/// *stretches*, and one that only continues a row is first summed by itself, into its first term.
constexpr std::size_t stretch_keys = 128;

template <class Wide>
struct SortedTerms {
  const std::uint64_t* keys;
  std::size_t count;
  Wide* terms;
  std::size_t width;

  [[nodiscard]] __device__ Wide& at(std::size_t key, std::size_t column) const {
    return terms[position_of(keys[key]) * width + column];
  }
  [[nodiscard]] __device__ bool starts_summed_stretch(std::size_t key) const {
    return key % stretch_keys == 0 && key > 0 && key + stretch_keys <= count &&
           row_of(keys[key - 1]) == row_of(keys[key + stretch_keys - 1]);
  }
};

template <class Wide>
struct SumStretches {
  SortedTerms<Wide> sorted;

  __device__ void operator()(std::size_t thread) const {
    const std::size_t first = thread / sorted.width * stretch_keys;
    const std::size_t column = thread % sorted.width;
    if (!sorted.starts_summed_stretch(first)) return;
    Wide sum = 0;
    for (std::size_t key = first; key < first + stretch_keys; ++key) sum += sorted.at(key, column);
    sorted.at(first, column) = sum;
  }
};

/// There is a thread for each key and column. Those of a row's first key add all its terms.
template <class Wide>
struct AddRows {
  SortedTerms<Wide> sorted;
  Target table;

  __device__ void operator()(std::size_t thread) const {
    std::size_t key = thread / sorted.width;
    const std::size_t column = thread % sorted.width;
    const std::uint64_t row = row_of(sorted.keys[key]);
    if (row == no_row || (key > 0 && row_of(sorted.keys[key - 1]) == row)) return;
    Wide sum = load<Wide>(table.data, table.dtype, row * sorted.width + column);
    for (; key < sorted.count && row_of(sorted.keys[key]) == row;
         key += sorted.starts_summed_stretch(key) ? stretch_keys : 1) {
      sum += sorted.at(key, column);
    }
    store(table, row * sorted.width + column, sum);
  }
};

template <class Wide>
void add_sorted(cudaStream_t stream, SortedTerms<Wide> sorted, Target table) {
  for_each(stream, sorted.count / stretch_keys * sorted.width, SumStretches<Wide>{sorted});
  for_each(stream, sorted.count * sorted.width, AddRows<Wide>{sorted, table});
}

}  // namespace

void scale(cudaStream_t stream, Source from, Target to, std::size_t count, double multiplier, double divisor) {
  if (to.dtype == DType::int64) return for_each(stream, count, CopyIndices{from, to});
  if (to.dtype == DType::float64) return for_each(stream, count, Scale<double>{from, to, multiplier, divisor});
  for_each(stream, count, Scale<float>{from, to, static_cast<float>(multiplier), static_cast<float>(divisor)});
}

void compare(cudaStream_t stream, const void* a, const void* b, std::size_t size_bytes, std::uint64_t* differs) {
  const Words words = words_of(a, size_bytes);
  for_each(stream, threads_for(words), Compare{words, words_of(b, size_bytes), threads_for(words), differs});
}

void copy_runs(cudaStream_t stream, const std::vector<Run>& runs) { in_batches(stream, runs, CopyBytes{}); }

void add_checksums(cudaStream_t stream, const std::vector<Run>& runs) { in_batches(stream, runs, Checksum{}); }

void make_keys(cudaStream_t stream, Source indices, std::size_t count, std::size_t first, std::int64_t table_rows,
               std::uint64_t* keys, std::int64_t* bad_index) {
  for_each(stream, count, MakeKeys{indices, first, table_rows, keys, bad_index});
}

const std::uint64_t* sort_keys(cudaStream_t stream, std::uint64_t* keys, std::uint64_t* spare, std::size_t count) {
  for (std::size_t run = 1; run < count; run *= 2) {
    for_each(stream, count, Merge{keys, spare, count, run});
    std::swap(keys, spare);
  }
  return keys;
}

void add_rows(cudaStream_t stream, const std::uint64_t* keys, std::size_t count, Target terms, Target table,
              std::size_t width) {
  if (terms.dtype == DType::float64)
    return add_sorted<double>(stream, {keys, count, static_cast<double*>(terms.data), width}, table);
  add_sorted<float>(stream, {keys, count, static_cast<float*>(terms.data), width}, table);
}

}  // namespace poseidon::cuda
