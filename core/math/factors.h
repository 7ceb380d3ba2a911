// From sufficient factors to a gradient.
#pragma once

#include <poseidon/gradient.h>

#include <span>
#include <string_view>
#include <vector>

#include "core/math/tensor_view.h"

namespace poseidon {

struct ScaledFactors {
  Factors factors;
  double scale = 1;
};

inline std::size_t rows_in(std::span<const ScaledFactors> pairs) {
  std::size_t rows = 0;
  for (const ScaledFactors& pair : pairs) rows += pair.factors.input.shape[0];
  return rows;
}

/// The kind of one pair, which has that input, of a weight of that kind.
inline FactorKind kind_of_pair(FactorKind kind, const ConstTensor& input) {
  if (kind != FactorKind::tied) return kind;
  return is_floating(input.dtype) ? FactorKind::linear : FactorKind::embedding;
}

/// Calls `rebuild(kind, pairs, add)` so that each call has pairs of one kind, and all but the first add.
void kind_by_kind(FactorKind kind, std::span<const ScaledFactors> pairs, bool add, const auto& rebuild) {
  if (kind != FactorKind::tied) return rebuild(kind, pairs, add);
  std::vector<ScaledFactors> products;
  std::vector<ScaledFactors> lookups;
  for (const ScaledFactors& pair : pairs) (is_floating(pair.factors.input.dtype) ? products : lookups).push_back(pair);
  if (!products.empty()) rebuild(FactorKind::linear, products, add);
  rebuild(FactorKind::embedding, lookups, add || !products.empty());
}

/// Throws, with `name` as the parameter's, unless the input factor fits a weight of that kind and shape.
void check_input(FactorKind kind, const Shape& weight, const ConstTensor& input, std::string_view name);
/// The same for a whole pair.
void check_factors(FactorKind kind, const Shape& weight, const Factors& factors, std::string_view name);
/// Throws unless an embedding's indices, in host memory, are rows of its table.
void check_indices(const Shape& weight, const ConstTensor& input, std::string_view name);

/// Writes the sum of the pairs' scaled products to `gradient`, or with `add`, adds it to what is there.
/// The result depends on the order of the pairs, but not on the number of threads.
void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add);

}  // namespace poseidon
