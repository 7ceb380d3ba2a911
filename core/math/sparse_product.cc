// A row of the product is a sum of x's rows, weighted by a column of dy. x is cut into *strips*, each so narrow that
// its sums fit the registers and so short that it stays in the first-level cache, while every column's terms pass over
// it.
#include "core/math/sparse_product.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>

#include "core/base/buffer.h"
#include "core/math/tensor_view.h"

#define POSEIDON_AVX2 __attribute__((target("avx2,fma")))

namespace poseidon {
namespace {

constexpr std::size_t vector_floats = 8;
constexpr std::size_t strip_columns = 64;
constexpr std::size_t strip_rows = 128;
/// The terms of so many of dy's columns stay in the second-level cache.
constexpr std::size_t listed_columns = 256;

struct StripTerm {
  std::uint32_t offset;  ///< Of x's row within a strip.
  float weight;
};

/// The bits without the sign, which order as the sizes do.
std::uint32_t magnitude(float value) { return std::bit_cast<std::uint32_t>(value) << 1U; }

POSEIDON_AVX2 std::size_t count_from(const Matrix<const float>& matrix, std::uint32_t least_magnitude) {
  std::size_t count = 0;
  for (std::size_t row = 0; row < matrix.rows; ++row) {
    const float* values = matrix.row(row);
    std::uint32_t in_row = 0;
    for (std::size_t i = 0; i < matrix.columns; ++i) in_row += magnitude(values[i]) >= least_magnitude ? 1 : 0;
    count += in_row;
  }
  return count;
}

std::size_t strips_of(const Matrix<const float>& x) { return (x.columns + strip_columns - 1) / strip_columns; }

/// By oneDNN's word and not the CPU's, so that hosts whose GEMMs are alike choose alike.
bool gemm_has(dnnl_cpu_isa_t isa) { return (dnnl_get_effective_cpu_isa() & isa) == isa; }

bool skipping_pays(const Matrix<const float>& dy, const Matrix<const float>& x) {
  if (!gemm_has(dnnl_cpu_isa_avx2) || !__builtin_cpu_supports("fma")) return false;
  // The terms that this product gets through while a GEMM does one, and the terms that a sum's start and end cost.
  const double speed = gemm_has(dnnl_cpu_isa_avx512_core) ? 0.35 : 0.8;
  constexpr std::size_t fixed_terms = 8;
  const std::size_t terms = (count_from(dy, 1) + fixed_terms * dy.columns) * strips_of(x) * strip_columns;
  return static_cast<double>(terms) <= speed * static_cast<double>(dy.rows * dy.columns * x.columns);
}

POSEIDON_AVX2 void add_terms(std::span<const StripTerm> terms, const float* strip, const float* from, float* to) {
  struct Sum {
    __m256 vector;
  };
  std::array<Sum, strip_columns / vector_floats> sums;
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i].vector = _mm256_loadu_ps(from + i * vector_floats);
#pragma GCC unroll 2
  for (const StripTerm& term : terms) {
    const __m256 weight = _mm256_set1_ps(term.weight);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i].vector =
          _mm256_fmadd_ps(weight, _mm256_loadu_ps(strip + term.offset + i * vector_floats), sums[i].vector);
    }
  }
#pragma GCC unroll 8
  for (std::size_t i = 0; i < sums.size(); ++i) _mm256_storeu_ps(to + i * vector_floats, sums[i].vector);
}

/// The terms of some of dy's columns, one list after another.
class TermLists {
 public:
  void fill(const Matrix<const float>& dy, Range columns) {
    terms_ = memory_.resize_for<StripTerm>(listed_columns * strip_rows);
    std::size_t count = 0;
    for (std::size_t list = 0; list < columns.size(); ++list) {
      for (std::size_t row = 0; row < dy.rows; ++row) {
        const float weight = dy.row(row)[columns.begin + list];
        terms_[count] = {static_cast<std::uint32_t>(row * strip_columns), weight};
        count += magnitude(weight) != 0 ? 1 : 0;  // A branch would be missed half of the time.
      }
      starts_[list + 1] = count;
    }
  }

  std::span<const StripTerm> operator[](std::size_t list) const {
    return {terms_ + starts_[list], terms_ + starts_[list + 1]};
  }

 private:
  Buffer memory_;
  StripTerm* terms_ = nullptr;
  std::array<std::size_t, listed_columns + 1> starts_{};
};

/// The last strip is filled up with zeros.
const float* cut_into_strips(const Matrix<const float>& x) {
  thread_local Buffer memory;
  auto* const strips = memory.resize_for<float>(strips_of(x) * x.rows * strip_columns);
  float* next = strips;
  for (std::size_t column = 0; column < x.columns; column += strip_columns) {
    const std::size_t width = std::min(strip_columns, x.columns - column);
    for (std::size_t row = 0; row < x.rows; ++row) {
      next = std::fill_n(std::copy_n(x.row(row) + column, width, next), strip_columns - width, 0.0F);
    }
  }
  return strips;
}

/// `out` has a row for each list, and is at most a strip wide.
POSEIDON_AVX2 void multiply_strip(const TermLists& lists, const float* strip, const Matrix<float>& out, bool add) {
  constexpr std::size_t line_floats = 16;
  constexpr std::size_t rows_ahead = 2;
  static constexpr std::array<float, strip_columns> zeros{};
  std::array<float, strip_columns> padded{};
  for (std::size_t row = 0; row < out.rows; ++row) {
    const float* coming = out.row(std::min(row + rows_ahead, out.rows - 1));
    for (std::size_t i = 0; i < out.columns; i += line_floats) __builtin_prefetch(coming + i, 1, 2);
    float* sums = out.columns == strip_columns ? out.row(row) : padded.data();
    if (add && sums == padded.data()) std::copy_n(out.row(row), out.columns, sums);
    add_terms(lists[row], strip, add ? sums : zeros.data(), sums);
    if (sums == padded.data()) std::copy_n(sums, out.columns, out.row(row));
  }
}

/// The factors have at most a strip's rows.
void multiply_strips(const Matrix<const float>& dy, const Matrix<const float>& x, const Matrix<float>& out, bool add) {
  thread_local TermLists kept;
  TermLists& lists = kept;  // In a shared library, each use of the other name is a call.
  const float* strips = cut_into_strips(x);
  for (std::size_t first = 0; first < dy.columns; first += listed_columns) {
    const Range listed{first, std::min(first + listed_columns, dy.columns)};
    lists.fill(dy, listed);
    for (std::size_t column = 0; column < x.columns; column += strip_columns) {
      const std::size_t width = std::min(strip_columns, x.columns - column);
      multiply_strip(lists, strips + column * x.rows, {out.row(first) + column, listed.size(), width, out.stride}, add);
    }
  }
}

}  // namespace

bool try_sparse_product(const Matrix<const float>& dy, const Matrix<const float>& x, const Matrix<float>& out,
                        bool add) {
  if (!skipping_pays(dy, x) || count_from(x, magnitude(std::numeric_limits<float>::infinity())) > 0) return false;
  const std::size_t parts = (x.rows + strip_rows - 1) / strip_rows;
  for (std::size_t part = 0; part < parts; ++part) {
    const Range rows = even_part(x.rows, parts, part);
    multiply_strips({dy.row(rows.begin), rows.size(), dy.columns, dy.stride},
                    {x.row(rows.begin), rows.size(), x.columns, x.stride}, out, add || part > 0);
  }
  return true;
}

}  // namespace poseidon

#else

bool poseidon::try_sparse_product(const Matrix<const float>& /*dy*/, const Matrix<const float>& /*x*/,
                                  const Matrix<float>& /*out*/, bool /*add*/) {
  return false;
}

#endif
