#include "core/math/combine.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/math/default_rounding.h"
#include "core/math/half.h"
#include "core/math/vectorised.h"

namespace poseidon {
namespace {

/// The type in which values of type T are added.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <class Visitor>
void with_floating_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::float64:
      return visit(double{});
    case DType::float16:
      return visit(Float16{});
    case DType::bfloat16:
      return visit(BFloat16{});
    default:
      return visit(float{});
  }
}

template <class Visitor>
void with_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::int8:
      return visit(std::int8_t{});
    case DType::uint8:
      return visit(std::uint8_t{});
    case DType::int16:
      return visit(std::int16_t{});
    case DType::int32:
      return visit(std::int32_t{});
    case DType::int64:
      return visit(std::int64_t{});
    default:
      return with_floating_type(dtype, visit);
  }
}

template <class W>
W weighted(W value, W weight) {
  if constexpr (std::is_floating_point_v<W>) return weight * value;
  return value;
}

template <class W>
W plus(W left, W right) {
  if constexpr (std::is_floating_point_v<W>) {
    return left + right;
  } else {
    return static_cast<W>(static_cast<std::make_unsigned_t<W>>(left) + static_cast<std::make_unsigned_t<W>>(right));
  }
}

template <class T>
void store(const Wide<T>* running, double divisor, T* out, std::size_t count) {
  if (std::is_floating_point_v<Wide<T>> && divisor != 1) {
    for (std::size_t i = 0; i < count; ++i) out[i] = T(running[i] / static_cast<Wide<T>>(divisor));
  } else {
    for (std::size_t i = 0; i < count; ++i) out[i] = T(running[i]);
  }
}

/// Folds the terms over one tile at a time, so that the running values stay in the first-level cache.
template <class T, class Fold>
void fold_terms(std::span<const Term> terms, double divisor, T* out, std::size_t count, Fold fold) {
  using W = Wide<T>;
  constexpr std::size_t tile_values = 256;
  alignas(64) std::array<W, tile_values> running;
  for (std::size_t begin = 0; begin < count; begin += tile_values) {
    const std::size_t size = std::min(tile_values, count - begin);
    bool started = false;
    for (const Term& term : terms) {
      if (term.weight == 0) continue;
      const T* values = reinterpret_cast<const T*>(term.values) + begin;
      const auto weight = std::is_floating_point_v<W> ? static_cast<W>(term.weight) : W{1};
      if (started) {
        for (std::size_t i = 0; i < size; ++i) running[i] = fold(running[i], weighted(W(values[i]), weight));
      } else {
        for (std::size_t i = 0; i < size; ++i) running[i] = weighted(W(values[i]), weight);
      }
      started = true;
    }
    if (!started) running.fill(0);
    store(running.data(), divisor, out + begin, size);
  }
}

/// The same for the usual two terms of float32 or float64, in one pass.
template <class T, class Fold>
void fold_pair(const Term& first, const Term& second, double divisor, T* out, std::size_t count, Fold fold) {
  const auto* a = reinterpret_cast<const T*>(first.values);
  const auto* b = reinterpret_cast<const T*>(second.values);
  const auto a_weight = static_cast<T>(first.weight);
  const auto b_weight = static_cast<T>(second.weight);
  const auto pass = [&](auto finish) {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) out[i] = finish(fold(a_weight * a[i], b_weight * b[i]));
  };
  if (divisor == 1) return pass([](T sum) { return sum; });
  pass([by = static_cast<T>(divisor)](T sum) { return sum / by; });
}

}  // namespace

POSEIDON_VECTORISED
void combine(Operation operation, DType dtype, std::span<const Term> terms, double divisor, Bytes out) {
  const DefaultRounding rounding;
  with_type(dtype, [&]<class T>(T /*type*/) {
    using W = Wide<T>;
    const auto fold = [&](auto how) {
      auto* values = reinterpret_cast<T*>(out.data());
      const std::size_t count = out.size() / sizeof(T);
      if constexpr (std::is_floating_point_v<T>) {
        const bool is_pair = terms.size() == 2 && terms[0].weight != 0 && terms[1].weight != 0;
        if (is_pair) return fold_pair(terms[0], terms[1], divisor, values, count, how);
      }
      fold_terms(terms, divisor, values, count, how);
    };
    // Only NaN differs from itself.
    if (operation == Operation::sum) fold([](W a, W b) { return plus(a, b); });
    if (operation == Operation::min) fold([](W a, W b) { return b < a || b != b ? b : a; });
    if (operation == Operation::max) fold([](W a, W b) { return b > a || b != b ? b : a; });
  });
}

POSEIDON_VECTORISED
void convert(DType from_dtype, const void* from, DType to_dtype, void* to, std::size_t count, double scale) {
  with_floating_type(from_dtype, [&]<class From>(From /*type*/) {
    with_floating_type(to_dtype, [&]<class To>(To /*type*/) {
      using W = Wide<To>;
      const auto* source = static_cast<const From*>(from);
      auto* target = static_cast<To*>(to);
      const auto factor = static_cast<W>(scale);
      for (std::size_t i = 0; i < count; ++i) target[i] = To(factor * static_cast<W>(Wide<From>(source[i])));
    });
  });
}

POSEIDON_VECTORISED
void add_scaled(DType from_dtype, const void* from, DType to_dtype, void* to, std::size_t count, double scale) {
  with_floating_type(from_dtype, [&]<class From>(From /*type*/) {
    const auto* source = static_cast<const From*>(from);
    const auto add_to = [&]<class To>(To* target) {
      const auto factor = static_cast<To>(scale);
      for (std::size_t i = 0; i < count; ++i) target[i] += factor * static_cast<To>(Wide<From>(source[i]));
    };
    if (to_dtype == DType::float64) return add_to(static_cast<double*>(to));
    add_to(static_cast<float*>(to));
  });
}

std::uint32_t crc32_of(ConstBytes bytes, std::uint32_t start) {
  if (bytes.empty()) return start;  // A null pointer would make zlib start again.
  return static_cast<std::uint32_t>(crc32_z(start, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

}  // namespace poseidon
