#include "core/math/split.h"

#include "core/math/default_rounding.h"
#include "core/math/half.h"
#include "core/math/vectorised.h"

namespace poseidon {
namespace {

template <class T>
struct HostWeight {
  T* values;
  float* shareds;
  BFloat16* leads;
  std::size_t index;

  [[nodiscard]] float value() const { return static_cast<float>(values[index]); }
  [[nodiscard]] float shared() const { return shareds[index]; }
  [[nodiscard]] float lead() const { return static_cast<float>(leads[index]); }
  [[nodiscard]] static float rounded(float value) { return static_cast<float>(T(value)); }
  [[nodiscard]] static float zero_if(bool condition, float value) {
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & ~mask_if(condition));
  }
  void set_value(float value) const { values[index] = T(value); }
  void set_shared(float value) const { shareds[index] = value; }
  void set_lead(float value) const { leads[index] = BFloat16(value); }
};

template <SplitAction action, class T>
double apply_to_each(const Split split) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < split.count; ++i) {
    sum += apply_to_weight(
        action, HostWeight<T>{static_cast<T*>(split.values), split.shared, static_cast<BFloat16*>(split.lead), i},
        split.factor);
  }
  return sum;
}

/// Makes the action a constant.
template <SplitAction first = SplitAction::measure>
double apply_one_from(SplitAction action, const Split& split) {
  if constexpr (first != SplitAction::merge) {
    if (action != first) return apply_one_from<static_cast<SplitAction>(static_cast<int>(first) + 1)>(action, split);
  }
  if (split.dtype == DType::float16) return apply_to_each<first, Float16>(split);
  return split.dtype == DType::bfloat16 ? apply_to_each<first, BFloat16>(split) : apply_to_each<first, float>(split);
}

}  // namespace

POSEIDON_VECTORISED
double apply(SplitAction action, const Split& split) {
  const DefaultRounding rounding;
  return apply_one_from(action, split);
}

}  // namespace poseidon
