// One thread codes a whole block. So it takes each sum in the order of core/code/quantiser.cc, whose lanes are the
// indices modulo 8 here.
#include <algorithm>
#include <cmath>

#include "core/cuda/batch.cuh"
#include "core/cuda/code_kernels.h"
#include "core/cuda/values.cuh"

namespace poseidon::cuda {
namespace {

constexpr std::size_t block_values = quantised_block_values;

std::size_t parts_of(std::size_t count, std::size_t part) { return (count + part - 1) / part; }
__device__ std::size_t least(std::size_t a, std::size_t b) { return a < b ? a : b; }

/// One block of a run, and its place in the run's code.
template <class Byte>
struct Block {
  float* values;
  std::size_t count;
  Byte* code;
  int bits;
  std::uint32_t seed;

  std::uint32_t words[8 * block_lanes];
  float turned[block_values];

  __device__ Block(const CodedValues<Byte>& run, std::size_t number)
      : values(run.values + number * block_values),
        count(least(block_values, run.count - number * block_values)),
        code(run.code + sizeof(seed) + number * (sizeof(__nv_bfloat16) + block_values / 8 * run.bits)),
        bits(run.bits) {
    memcpy(&seed, run.code, sizeof(seed));
    seed += static_cast<std::uint32_t>(number * block_lanes);
  }

  [[nodiscard]] __device__ std::size_t word_count() const { return block_lanes * bits; }
  [[nodiscard]] __device__ float middle() const { return static_cast<float>((1 << bits) - 1) / 2; }
  __device__ std::uint32_t& word_of(std::size_t index) {
    return words[index / block_lanes * bits / 32 * block_lanes + index % block_lanes];
  }
  [[nodiscard]] __device__ std::size_t shift_of(std::size_t index) const { return index / block_lanes * bits % 32; }

  __device__ void flip_signs() {
    for (std::uint32_t lane = 0; lane < block_lanes; ++lane) {
      std::uint32_t signs = seed + lane;
      scramble(signs);
      for (std::size_t index = lane; index < block_values; index += block_lanes, signs <<= 1) {
        if ((signs & 0x80000000U) != 0) turned[index] = -turned[index];
      }
    }
  }

  __device__ void mix(std::size_t stride) {
    for (std::size_t pair = 0; pair < block_values / 2; ++pair) {
      const std::size_t low = 2 * pair - (pair & (stride - 1));
      const float a = turned[low];
      const float b = turned[low + stride];
      turned[low] = a + b;
      turned[low + stride] = a - b;
    }
  }

  __device__ void hadamard() {
    mix(block_lanes);
    for (std::size_t stride = 1; stride < block_values; stride *= 2) {
      if (stride != block_lanes) mix(stride);
    }
  }

  /// Fills the words, and returns the spacing that goes with them.
  __device__ float round_to_levels(Fit fit) {
    for (std::size_t word = 0; word < word_count(); ++word) words[word] = 0;
    float magnitudes[block_lanes] = {};
    for (std::size_t index = 0; index < block_values; ++index) magnitudes[index % block_lanes] += fabsf(turned[index]);
    const float spacing = spacing_for(bits, sum_of_lanes(magnitudes));
    if (!(spacing < INFINITY)) return NAN;
    if (spacing < least_spacing) return 0;

    const float inverse = 1 / spacing;
    const int highest = (1 << bits) - 1;
    float products[block_lanes] = {};
    float squares[block_lanes] = {};
    for (std::size_t index = 0; index < block_values; ++index) {
      const float value = turned[index] * inverse;
      const int unbounded = static_cast<int>(value + (middle() + 0.5F));
      const int level = unbounded < 0 ? 0 : unbounded > highest ? highest : unbounded;
      word_of(index) |= static_cast<std::uint32_t>(level) << shift_of(index);
      const float rounded = static_cast<float>(level) - middle();
      products[index % block_lanes] += rounded * value;
      squares[index % block_lanes] += fit == Fit::closest ? rounded * rounded : value * value;
    }
    return fitted_spacing(fit, spacing, sum_of_lanes(products), sum_of_lanes(squares));
  }

  /// values += factor · the levels, turned back.
  __device__ void add_levels(float factor) {
    for (std::size_t index = 0; index < block_values; ++index) {
      turned[index] = static_cast<float>(word_of(index) >> shift_of(index) & ((1U << bits) - 1)) - middle();
    }
    hadamard();
    flip_signs();
    for (std::size_t index = 0; index < count; ++index) values[index] += factor * turned[index];
  }
};

/// It comes first, since the blocks overwrite the values that the seed is drawn from.
struct WriteSeeds {
  std::uint32_t salt;

  static std::size_t threads_of(const CodedValues<std::byte>& /*run*/) { return 1; }

  __device__ void operator()(const CodedValues<std::byte>& run, std::size_t /*thread*/, std::size_t /*threads*/) const {
    const std::uint32_t seed = seed_of(run.values, run.count, salt);
    memcpy(run.code, &seed, sizeof(seed));
  }
};

struct Quantise {
  Fit fit;

  static std::size_t threads_of(const CodedValues<std::byte>& run) { return parts_of(run.count, block_values); }

  __device__ void operator()(const CodedValues<std::byte>& run, std::size_t number, std::size_t /*threads*/) const {
    constexpr std::uint16_t hosts_nan = 0x7fc0;
    Block<std::byte> block(run, number);
    for (std::size_t index = 0; index < block_values; ++index) {
      block.turned[index] = index < block.count ? block.values[index] : 0;
    }
    block.flip_signs();
    block.hadamard();
    const __nv_bfloat16 spacing = __float2bfloat16_rn(block.round_to_levels(fit));
    const float sent = __bfloat162float(spacing);
    const __nv_bfloat16_raw raw = spacing;
    const std::uint16_t spacing_bits = sent != sent ? hosts_nan : raw.x;
    memcpy(block.code, &spacing_bits, sizeof(spacing_bits));
    memcpy(block.code + sizeof(spacing_bits), block.words, block.word_count() * sizeof(std::uint32_t));
    for (std::size_t index = 0; sent != sent && index < block.count; ++index) block.values[index] = 0;
    if (sent > 0) block.add_levels(-sent);
  }
};

struct AddDequantised {
  float weight;

  static std::size_t threads_of(const CodedValues<const std::byte>& run) { return parts_of(run.count, block_values); }

  __device__ void operator()(const CodedValues<const std::byte>& run, std::size_t number,
                             std::size_t /*threads*/) const {
    Block<const std::byte> block(run, number);
    __nv_bfloat16_raw raw{};
    memcpy(&raw.x, block.code, sizeof(raw.x));
    memcpy(block.words, block.code + sizeof(raw.x), block.word_count() * sizeof(std::uint32_t));
    const float spacing = __bfloat162float(raw);
    if (spacing != 0) block.add_levels(weight * spacing);
  }
};

/// The three kernels of `carry_error`. A run has three sums in each lane, and then the factor of its error.
struct Carry {
  static constexpr std::size_t run_doubles = 3 * length_lanes + 1;
  enum class Stage : std::uint8_t { sum_lanes, choose_factor, add };

  Stage stage;
  const std::byte* own;
  std::size_t own_value_bytes;
  const float* fresh;
  float* error;
  std::size_t count;
  double* scratch;

  struct Sums {
    double room = 0;
    double owed = 0;
    double nonzeros = 0;
  };

  [[nodiscard]] __device__ Sums* lanes_of(std::size_t run) const {
    return reinterpret_cast<Sums*>(scratch + run * run_doubles);
  }
  [[nodiscard]] __device__ double& factor_of(std::size_t run) const { return scratch[(run + 1) * run_doubles - 1]; }
  [[nodiscard]] __device__ std::size_t end_of(std::size_t run) const {
    return least(count, (run + 1) * coded_run_values);
  }
  [[nodiscard]] __device__ std::size_t tail_of(std::size_t run) const {
    return end_of(run) / length_lanes * length_lanes;
  }

  [[nodiscard]] __device__ Sums sum(std::size_t begin, std::size_t end, std::size_t stride) const {
    Sums sums;
    unsigned own_bits = 0;
    for (std::size_t index = begin; index < end; index += stride) {
      sums.room += static_cast<double>(fresh[index]) * fresh[index];
      sums.owed += static_cast<double>(error[index]) * error[index];
      for (std::size_t byte = 0; own_bits == 0 && byte < own_value_bytes; ++byte) {
        own_bits = static_cast<unsigned>(own[index * own_value_bytes + byte]);
      }
    }
    sums.nonzeros = own_bits;
    return sums;
  }

  __device__ void operator()(std::size_t thread) const {
    if (stage == Stage::sum_lanes) {
      const std::size_t run = thread / length_lanes;
      const std::size_t lane = thread % length_lanes;
      lanes_of(run)[lane] = sum(run * coded_run_values + lane, tail_of(run), length_lanes);
    } else if (stage == Stage::choose_factor) {
      Sums all = sum(tail_of(thread), end_of(thread), 1);
      for (const Sums* lane = lanes_of(thread); lane < lanes_of(thread) + length_lanes; ++lane) {
        all = {all.room + lane->room, all.owed + lane->owed, all.nonzeros + lane->nonzeros};
      }
      const bool has_zeros = own_value_bytes > 0 && all.nonzeros == 0;
      factor_of(thread) = all.owed > all.room && !has_zeros ? sqrt(all.room / all.owed) : 1;
    } else {
      const double factor = factor_of(thread / coded_run_values);
      error[thread] = factor == 0 ? fresh[thread] : fresh[thread] + static_cast<float>(factor) * error[thread];
    }
  }
};

struct GpuWeight {
  Split split;
  std::size_t index;

  [[nodiscard]] __device__ float value() const { return load<float>(split.values, split.dtype, index); }
  [[nodiscard]] __device__ float shared() const { return split.shared[index]; }
  [[nodiscard]] __device__ float lead() const { return load<float>(split.lead, DType::bfloat16, index); }
  [[nodiscard]] __device__ float rounded(float value) const {
    if (split.dtype == DType::float16) return __half2float(__float2half_rn(value));
    return split.dtype == DType::bfloat16 ? __bfloat162float(__float2bfloat16_rn(value)) : value;
  }
  static __device__ float zero_if(bool condition, float value) { return condition ? 0 : value; }
  __device__ void set_value(float value) const { store({split.values, split.dtype}, index, value); }
  __device__ void set_shared(float value) const { split.shared[index] = value; }
  __device__ void set_lead(float value) const { store({split.lead, DType::bfloat16}, index, value); }
};

/// One thread adds up the sums of all a split's threads, so those are not too many.
std::size_t threads_for(const Split& split) { return std::min<std::size_t>(parts_of(split.count, 128), 16384); }

struct Apply {
  struct Item {
    Split split;
    double* sums;  ///< One for each thread, or null.
  };

  SplitAction action;

  static std::size_t threads_of(const Item& item) { return threads_for(item.split); }

  __device__ void operator()(const Item& item, std::size_t thread, std::size_t threads) const {
    double sum = 0;
    for (GpuWeight at{item.split, thread}; at.index < at.split.count; at.index += threads) {
      sum += apply_to_weight(action, at, at.split.factor);
    }
    if (item.sums != nullptr) item.sums[thread] = sum;
  }
};

struct AddUp {
  struct Item {
    const double* sums;
    std::size_t count;
    double* result;
  };

  static std::size_t threads_of(const Item& /*item*/) { return 1; }

  __device__ void operator()(const Item& item, std::size_t /*thread*/, std::size_t /*threads*/) const {
    double total = 0;
    for (std::size_t index = 0; index < item.count; ++index) total += item.sums[index];
    *item.result = total;
  }
};

}  // namespace

void quantise(cudaStream_t stream, Fit fit, std::uint32_t salt, const std::vector<CodedValues<std::byte>>& runs) {
  in_batches(stream, runs, WriteSeeds{salt});
  in_batches(stream, runs, Quantise{fit});
}

void add_dequantised(cudaStream_t stream, float weight, const std::vector<CodedValues<const std::byte>>& runs) {
  in_batches(stream, runs, AddDequantised{weight});
}

std::size_t scratch_to_carry(std::size_t count) { return parts_of(count, coded_run_values) * Carry::run_doubles; }

void carry_error(cudaStream_t stream, const std::byte* own, std::size_t own_value_bytes, const float* fresh,
                 float* error, std::size_t count, double* scratch) {
  const auto in_stage = [&](Carry::Stage stage, std::size_t threads) {
    for_each(stream, threads, Carry{stage, own, own_value_bytes, fresh, error, count, scratch});
  };
  const std::size_t runs = parts_of(count, coded_run_values);
  in_stage(Carry::Stage::sum_lanes, runs * length_lanes);
  in_stage(Carry::Stage::choose_factor, runs);
  in_stage(Carry::Stage::add, count);
}

std::size_t scratch_to_apply(const std::vector<Split>& splits) {
  std::size_t count = 0;
  for (const Split& split : splits) count += threads_for(split);
  return count;
}

void apply(cudaStream_t stream, SplitAction action, const std::vector<Split>& splits, double* results,
           double* scratch) {
  std::vector<Apply::Item> items;
  std::vector<AddUp::Item> totals;
  for (const Split& split : splits) {
    const std::size_t threads = results != nullptr ? threads_for(split) : 0;
    double* const sums = threads > 0 ? scratch : nullptr;
    items.push_back({split, sums});
    if (results != nullptr) totals.push_back({sums, threads, results + totals.size()});
    scratch += threads;
  }
  in_batches(stream, items, Apply{action});
  in_batches(stream, totals, AddUp{});
}

}  // namespace poseidon::cuda
