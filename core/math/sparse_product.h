// Behind a ReLU or a dropout, half or more of a layer's output gradient is exactly 0. A product that skips those terms
// has the same value, and takes less time than any GEMM.
#pragma once

#include <cstddef>

namespace poseidon {

/// A float32 matrix whose rows lie `stride` values apart.
template <class Float>
struct Matrix {
  Float* values = nullptr;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t stride = 0;

  [[nodiscard]] Float* row(std::size_t index) const { return values + index * stride; }
};

/// Writes dyᵀx to `out`, or with `add`, adds it. Returns false, having done nothing, if a GEMM would be quicker on this
/// CPU, or if x has a value that a zero does not cancel.
bool try_sparse_product(const Matrix<const float>& dy, const Matrix<const float>& x, const Matrix<float>& out,
                        bool add);

}  // namespace poseidon
