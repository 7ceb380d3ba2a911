// The kernels of an exchange: sums, codes, and the rebuild of a gradient from its factors.
#include <benchmark/benchmark.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "core/base/buffer.h"
#include "core/code/packing.h"
#include "core/code/quantiser.h"
#include "core/math/combine.h"
#include "core/math/factors.h"

namespace poseidon {
namespace {

/// Every byte is the same, which is an ordinary number in each floating-point type.
Buffer filled(std::size_t size_bytes) {
  Buffer buffer;
  std::ranges::fill(buffer.resize(size_bytes), std::byte{0x3c});
  return buffer;
}

constexpr std::int64_t side = 4096;

void count_flops(benchmark::State& state, std::int64_t rows) {
  state.counters["FLOP/s"] = {static_cast<double>(2 * rows * side * side),
                              benchmark::Counter::kIsIterationInvariantRate};
}

/// Arguments: the terms, and the bytes of each. The rate counts the bytes that are read.
void mean(benchmark::State& state, DType dtype) {
  const auto size_bytes = static_cast<std::size_t>(state.range(1));
  std::vector<Buffer> buffers;
  std::vector<Term> terms;
  while (std::ssize(terms) < state.range(0)) terms.push_back({buffers.emplace_back(filled(size_bytes)).bytes().data()});
  for ([[maybe_unused]] const auto iteration : state) {
    combine(Operation::sum, dtype, terms, static_cast<double>(terms.size()), buffers.front().bytes());
  }
  state.SetBytesProcessed(state.iterations() * state.range(0) * state.range(1));
}

void mean_sizes(benchmark::internal::Benchmark* benchmark) { benchmark->ArgsProduct({{2, 8}, {32 << 10, 4 << 20}}); }
BENCHMARK_CAPTURE(mean, float32, DType::float32)->Apply(mean_sizes);
BENCHMARK_CAPTURE(mean, float16, DType::float16)->Apply(mean_sizes);
BENCHMARK_CAPTURE(mean, bfloat16, DType::bfloat16)->Apply(mean_sizes);

/// 64 MiB, which no cache holds. The codes' rates count these bytes once, for the way there and back.
std::vector<float> gradient_values() {
  std::vector<float> values(16 << 20);
  std::minstd_rand random(values.size());
  std::normal_distribution<float> normal(0, 1e-3F);
  for (float& value : values) value = normal(random);
  return values;
}

void time_round_trips(benchmark::State& state, const std::function<void(std::span<float>, Bytes)>& there_and_back) {
  constexpr std::size_t run_values = 1 << 16;
  static const std::vector<float> original = gradient_values();
  std::vector<float> values = original;
  ByteString code(most_packed_bytes(run_values));
  for ([[maybe_unused]] const auto iteration : state) {
    for (std::size_t first = 0; first < values.size(); first += run_values) {
      there_and_back(std::span(values).subspan(first, run_values), code);
    }
    benchmark::DoNotOptimize(values.data());
  }
  state.SetBytesProcessed(state.iterations() * std::ssize(values) * std::int64_t{sizeof(float)});
}

void memcpy_there_and_back(benchmark::State& state) {
  time_round_trips(state, [](std::span<float> values, Bytes code) {
    std::memcpy(code.data(), values.data(), values.size_bytes());
    benchmark::ClobberMemory();
    std::memcpy(values.data(), code.data(), values.size_bytes());
  });
}
BENCHMARK(memcpy_there_and_back)->Unit(benchmark::kMillisecond);

void pack_and_unpack(benchmark::State& state) {
  time_round_trips(state, [](std::span<float> values, Bytes code) {
    unpack(code.first(pack(values, /*packs_exponents=*/true, code)), values);
  });
}
BENCHMARK(pack_and_unpack)->Unit(benchmark::kMillisecond);

/// Argument: the bits a value. The code's error is worked out too.
void quantise_and_back(benchmark::State& state) {
  time_round_trips(state, [bits = static_cast<int>(state.range(0))](std::span<float> values, Bytes code) {
    quantise(bits, Fit::closest, 0, values, code);
    add_dequantised(bits, code, 1, values);
  });
}
BENCHMARK(quantise_and_back)->Arg(1)->Arg(2)->Arg(4)->Arg(8)->Unit(benchmark::kMillisecond);

/// Zeros at random places, as behind a ReLU.
Buffer with_zeros(std::size_t count, std::int64_t percent) {
  Buffer buffer = filled(count * sizeof(float));
  std::minstd_rand random(count);
  for (float& value : std::span(buffer.resize_for<float>(count), count)) {
    if (static_cast<std::int64_t>(random() % 100) < percent) value = 0;
  }
  return buffer;
}

/// Arguments: the workers, the rows of each, and the zeros in dy in percent. The rate counts them too.
void rebuild_linear(benchmark::State& state) {
  const std::int64_t rows = state.range(1);
  const Buffer factor = filled(rows * side * sizeof(float));
  const Buffer gradient = filled(side * side * sizeof(float));
  const ConstTensor view(factor.bytes().data(), DType::float32, {rows, side});
  const Buffer dy = with_zeros(rows * side, state.range(2));
  const std::vector<ScaledFactors> pairs(state.range(0),
                                         {{view, {dy.bytes().data(), DType::float32, view.shape}}, 0.5});
  for ([[maybe_unused]] const auto iteration : state) {
    rebuild(FactorKind::linear, pairs, {gradient.bytes().data(), DType::float32, {side, side}}, /*add=*/false);
  }
  count_flops(state, state.range(0) * rows);
}
BENCHMARK(rebuild_linear)->ArgsProduct({{2}, {16, 64, 1024}, {0, 50, 90}})->Unit(benchmark::kMillisecond);

/// The same product as one call of oneDNN, on rows that are already side by side.
void one_gemm(benchmark::State& state) {
  const std::int64_t rows = state.range(0);
  const Buffer factor = filled(rows * side * sizeof(float));
  const Buffer gradient = filled(side * side * sizeof(float));
  const auto* values = reinterpret_cast<const float*>(factor.bytes().data());
  auto* out = reinterpret_cast<float*>(gradient.bytes().data());
  for ([[maybe_unused]] const auto iteration : state) {
    dnnl_sgemm('T', 'N', side, side, rows, 0.5F, values, side, values, side, 0, out, side);
  }
  count_flops(state, rows);
}
BENCHMARK(one_gemm)->Arg(32)->Arg(128)->Arg(2048)->Unit(benchmark::kMillisecond);

/// Argument: the touched rows of a table of 300,000 × 64.
void rebuild_embedding(benchmark::State& state) {
  const Shape table{300'000, 64};
  std::vector<std::int64_t> indices(state.range(0));
  for (std::size_t i = 0; i < indices.size(); ++i) indices[i] = static_cast<std::int64_t>(i * 104'729) % table[0];
  const Buffer dy = filled(indices.size() * table[1] * sizeof(float));
  const Buffer gradient = filled(table[0] * table[1] * sizeof(float));
  const Factors factors{{indices.data(), {state.range(0)}},
                        {dy.bytes().data(), DType::float32, {state.range(0), table[1]}}};
  const std::vector<ScaledFactors> pairs{{factors}};
  for ([[maybe_unused]] const auto iteration : state) {
    rebuild(FactorKind::embedding, pairs, {gradient.bytes().data(), DType::float32, table}, /*add=*/false);
  }
}
BENCHMARK(rebuild_embedding)->Arg(8192)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace poseidon
