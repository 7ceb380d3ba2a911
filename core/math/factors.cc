#include "core/math/factors.h"

#include <fmt/core.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/quiet_thread.h"
#include "core/math/combine.h"
#include "core/math/default_rounding.h"
#include "core/math/sparse_product.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

std::size_t extent(const ConstTensor& tensor, std::size_t axis) { return static_cast<std::size_t>(tensor.shape[axis]); }

/// Where value [row, column] of a matrix lies.
template <class Void>
auto* element(const BasicTensor<Void>& matrix, std::size_t row, std::size_t column) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  const auto width = static_cast<std::size_t>(matrix.shape[1]);
  return static_cast<Byte*>(matrix.data) + (row * width + column) * size_of(matrix.dtype);
}

std::int64_t index_at(const ConstTensor& indices, std::size_t position) {
  if (indices.dtype == DType::int32) return static_cast<const std::int32_t*>(indices.data)[position];
  return static_cast<const std::int64_t*>(indices.data)[position];
}

/// A rectangle of a linear layer's gradient. One thread computes it, and its size follows from the shape alone, so that
/// hosts with different core counts still round alike.
struct Tile {
  Range rows;
  Range columns;
};

void dense_product(const Matrix<const float>& dy, const Matrix<const float>& x, const Matrix<float>& out, bool add) {
  const auto dim = [](std::size_t size) { return static_cast<dnnl_dim_t>(size); };
  // Some of oneDNN's kernels point the stack at a buffer on the heap, below which a signal's handler would write.
  const SignalsBlocked blocked;
  const dnnl_status_t status =
      dnnl_sgemm('T', 'N', dim(out.rows), dim(out.columns), dim(x.rows), 1, dy.values, dim(dy.stride), x.values,
                 dim(x.stride), add ? 1.0F : 0.0F, out.values, dim(out.stride));
  if (status != dnnl_success) throw Error(fmt::format("oneDNN's GEMM failed with status {}", static_cast<int>(status)));
}

/// Sums products into one tile, in float32. The pairs' rows are first stacked in two panels. A GEMM passes over the
/// whole tile however few rows it has, so one of many rows is cheaper than many of few; and on the factors' own
/// strides, which are often powers of two, oneDNN can be half as fast.
class TileProduct {
 public:
  TileProduct(const Tile& tile, float* out, std::size_t out_stride, bool add)
      : tile_(tile), out_(out), out_stride_(out_stride), started_(add) {
    fill_allocator_cache();
    thread_local std::array<Buffer, 2> panels;
    dy_panel_ = panels[0].resize_for<float>(panel_rows * stride_);
    x_panel_ = panels[1].resize_for<float>(panel_rows * stride_);
  }

  void add(const ScaledFactors& pair) {
    const auto& [x, dy] = pair.factors;
    for (std::size_t row = 0; row < extent(x, 0); ++row) {
      convert(dy.dtype, element(dy, row, tile_.rows.begin), DType::float32, dy_panel_ + stacked_ * stride_,
              tile_.rows.size(), pair.scale);
      convert(x.dtype, element(x, row, tile_.columns.begin), DType::float32, x_panel_ + stacked_ * stride_,
              tile_.columns.size());
      if (++stacked_ == panel_rows) flush();
    }
  }

  void finish() {
    flush();
    if (started_) return;
    for (std::size_t row = 0; row < tile_.rows.size(); ++row) {
      std::fill_n(out_ + row * out_stride_, tile_.columns.size(), 0.0F);
    }
  }

 private:
  static constexpr std::size_t panel_rows = 384;

  void flush() {
    if (stacked_ == 0) return;
    const Matrix<const float> dy{dy_panel_, stacked_, tile_.rows.size(), stride_};
    const Matrix<const float> x{x_panel_, stacked_, tile_.columns.size(), stride_};
    const Matrix<float> out{out_, dy.columns, x.columns, out_stride_};
    if (!try_sparse_product(dy, x, out, started_)) dense_product(dy, x, out, started_);
    started_ = true;
    stacked_ = 0;
  }

  Tile tile_;
  float* out_;
  std::size_t out_stride_;
  bool started_;
  /// Never a power of two, which would map a whole column to one set of the cache.
  std::size_t stride_ = (std::max(tile_.rows.size(), tile_.columns.size()) + 31) / 32 * 32 + 16;
  float* dy_panel_;
  float* x_panel_;
  std::size_t stacked_ = 0;
};

/// oneDNN has no float64 GEMM, so this adds one outer product after another.
void rebuild_float64_tile(const Tile& tile, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add) {
  for (std::size_t m = tile.rows.begin; m < tile.rows.end; ++m) {
    std::byte* out = element(gradient, m, tile.columns.begin);
    if (!add) std::memset(out, 0, tile.columns.size() * sizeof(double));
    for (const auto& [factors, scale] : pairs) {
      const auto& [x, dy] = factors;
      for (std::size_t k = 0; k < extent(x, 0); ++k) {
        double coefficient = 0;
        convert(dy.dtype, element(dy, k, m), DType::float64, &coefficient, 1, scale);
        add_scaled(x.dtype, element(x, k, tile.columns.begin), DType::float64, out, tile.columns.size(), coefficient);
      }
    }
  }
}

void rebuild_tile(const Tile& tile, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add) {
  if (gradient.dtype == DType::float64) return rebuild_float64_tile(tile, pairs, gradient, add);
  const auto sum_into = [&](float* out, std::size_t stride) {
    TileProduct product(tile, out, stride, add);
    for (const ScaledFactors& pair : pairs) product.add(pair);
    product.finish();
  };
  const auto row_start = [&](std::size_t row) { return element(gradient, tile.rows.begin + row, tile.columns.begin); };
  if (gradient.dtype == DType::float32) return sum_into(reinterpret_cast<float*>(row_start(0)), extent(gradient, 1));

  thread_local Buffer memory;
  auto* wide = memory.resize_for<float>(tile.rows.size() * tile.columns.size());
  const std::size_t width = tile.columns.size();
  for (std::size_t row = 0; add && row < tile.rows.size(); ++row) {
    convert(gradient.dtype, row_start(row), DType::float32, wide + row * width, width);
  }
  sum_into(wide, width);
  for (std::size_t row = 0; row < tile.rows.size(); ++row) {
    convert(DType::float32, wide + row * width, gradient.dtype, row_start(row), width);
  }
}

void rebuild_linear(std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add) {
  const std::size_t height = extent(gradient, 0);
  const std::size_t width = extent(gradient, 1);
  // Large tiles are a little faster, but a small weight needs small ones to keep several cores busy.
  std::size_t side = 1024;
  while (side > 256 && height * width < 12 * side * side) side /= 2;
  const std::size_t down = (height + side - 1) / side;
  const std::size_t across = (width + side - 1) / side;
  std::exception_ptr failure;
  // Inside a parallel region oneDNN stays on the calling thread. A thread that has once had a tile keeps scratch
  // memory of about a tile's size, so the tiles go to the same threads every time.
#pragma omp parallel for schedule(static, 1)
  for (std::size_t index = 0; index < down * across; ++index) {
    try {
      const DefaultRounding rounding;
      const Tile tile{even_part(height, down, index / across), even_part(width, across, index % across)};
      rebuild_tile(tile, pairs, gradient, add);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void rebuild_embedding(std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add) {
  struct Source {
    std::int64_t index;
    const ScaledFactors* pair;
    std::size_t row;
  };
  std::vector<Source> sources;
  for (const ScaledFactors& pair : pairs) {
    const ConstTensor& indices = pair.factors.input;
    for (std::size_t row = 0; row < extent(indices, 0); ++row) sources.push_back({index_at(indices, row), &pair, row});
  }
  std::stable_sort(sources.begin(), sources.end(), [](const Source& a, const Source& b) { return a.index < b.index; });

  const DefaultRounding rounding;
  if (!add) zero_out(bytes_of(gradient));
  const std::size_t width = extent(gradient, 1);
  const DType wide = sum_type(gradient.dtype);
  Buffer memory;
  std::byte* sum = memory.resize(width * size_of(wide)).data();
  for (auto source = sources.begin(); source != sources.end();) {
    const std::int64_t index = source->index;
    std::byte* out = element(gradient, static_cast<std::size_t>(index), 0);
    convert(gradient.dtype, out, wide, sum, width);
    for (; source != sources.end() && source->index == index; ++source) {
      const ConstTensor& dy = source->pair->factors.output_gradient;
      add_scaled(dy.dtype, element(dy, source->row, 0), wide, sum, width, source->pair->scale);
    }
    convert(wide, sum, gradient.dtype, out, width);
  }
}

}  // namespace

void check_input(FactorKind kind, const Shape& weight, const ConstTensor& input, std::string_view name) {
  if (kind == FactorKind::none) throw Error(fmt::format("'{}' was given factors, but was declared without them", name));
  check_tensor(input, fmt::format("the input factor of '{}'", name));
  const auto refuse = [&](const std::string& wanted) {
    throw Error(fmt::format("the input factor of '{}' is {}, but a weight of {} needs {}", name, describe(input),
                            describe(weight), wanted));
  };
  if (kind_of_pair(kind, input) == FactorKind::linear) {
    if (!is_floating(input.dtype) || input.shape.size() != 2 || input.shape[1] != weight[1]) {
      refuse(fmt::format("floating-point [rows, {}]", weight[1]));
    }
    return;
  }
  if ((input.dtype != DType::int32 && input.dtype != DType::int64) || input.shape.size() != 1) {
    refuse("int32 or int64 [rows]");
  }
}

void check_indices(const Shape& weight, const ConstTensor& input, std::string_view name) {
  for (std::size_t position = 0; position < extent(input, 0); ++position) {
    const std::int64_t index = index_at(input, position);
    if (index < 0 || index >= weight[0]) {
      throw Error(fmt::format("the input factor of '{}' holds the index {}, but the table has {} rows", name, index,
                              weight[0]));
    }
  }
}

void check_factors(FactorKind kind, const Shape& weight, const Factors& factors, std::string_view name) {
  const auto& [x, dy] = factors;
  check_input(kind, weight, x, name);
  check_tensor(dy, fmt::format("the output gradient of '{}'", name));
  const Shape wanted{x.shape[0], weight[kind_of_pair(kind, x) == FactorKind::linear ? 0 : 1]};
  if (!is_floating(dy.dtype) || dy.shape != wanted) {
    throw Error(fmt::format("the output gradient of '{}' is {}, but its weight and input need floating-point {}", name,
                            describe(dy), describe(wanted)));
  }
}

void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add) {
  if (gradient.count() == 0) return;
  kind_by_kind(kind, pairs, add, [&](FactorKind one_kind, std::span<const ScaledFactors> some, bool adds) {
    if (one_kind == FactorKind::linear) return rebuild_linear(some, gradient, adds);
    rebuild_embedding(some, gradient, adds);
  });
}

}  // namespace poseidon
