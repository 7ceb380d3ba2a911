// What a worker hands over for one parameter: a dense gradient, or its factors.
#pragma once

#include <poseidon/tensor.h>

#include <cstdint>
#include <vector>

namespace poseidon {

/// How a weight's gradient follows from K rows of its layer's input x and output gradient dy.
enum class FactorKind : std::uint8_t {
  none,       ///< It does not: the gradient is always dense.
  linear,     ///< Weight [M, N], x [K, N], dy [K, M]. The gradient is dyᵀx.
  embedding,  ///< Weight [M, N], x [K] of int32 or int64, dy [K, N]. Row k of dy is added to row x[k].
  sparse,     ///< As `embedding`, but the mean stays rows, which `Model::read_rows` gives. Nothing dense is made.
  tied,       ///< Both `linear` and `embedding`, as a head and its table share a weight. The type of x says which.
};

/// Whether rebuilding such a gradient takes a matrix product.
constexpr bool has_product(FactorKind kind) { return kind == FactorKind::linear || kind == FactorKind::tied; }

/// One pair of sufficient factors. K may be anything, zero too, and the types need not be the weight's.
struct Factors {
  ConstTensor input;
  ConstTensor output_gradient;
};

/// What one worker has for one parameter in one step: a dense part plus any number of factor pairs.
/// With neither, the worker did not use the parameter.
struct Gradient {
  /// Has the weight's shape and type, and receives the mean. It is Poseidon's from `push` until `wait` returns.
  /// A `sparse` parameter does not use it.
  Tensor buffer;
  /// Whether `buffer` holds a dense part on the way in. If not, its contents are ignored. False for `sparse`.
  bool has_dense = true;
  /// Read during `push` only.
  std::vector<Factors> factors = {};
  /// Lets a GPU round float32 factors to TF32 for their product. Under `sfb`, all who have factors must allow it.
  bool allow_tf32 = false;
};

}  // namespace poseidon
