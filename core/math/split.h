// The arithmetic of weights that are kept as the sum of two parts, which runtime/updates/weights.h explains.
#pragma once

#include <poseidon/tensor.h>

#include <cstddef>
#include <cstdint>

#include "core/math/anywhere.h"

namespace poseidon {

/// A run of a program's weights beside its parts. Its *change* is what it holds beyond their sum, as its type rounds
/// that.
struct Split {
  void* values;
  DType dtype;  ///< float32, or one of 16 bits.
  float factor;
  float* shared;
  void* lead;  ///< In bfloat16.
  std::size_t count;
};

/// Those that have a result sum it over the run.
enum class SplitAction : std::uint8_t {
  measure,        ///< The result is the squared change.
  measure_shown,  ///< The same, as if there were no lead.
  probe,          ///< The result is the change.
  add_update,     ///< lead += factor · change, whose square is the result.
  take_write,     ///< lead = values - shared
  add_write,      ///< lead += values - shared
  write,          ///< values = shared + lead
  merge,          ///< shared += lead. It needs no values.
};

/// Does it to one weight, which `at` reads, writes and rounds.
template <class Weight>
POSEIDON_ANYWHERE double apply_to_weight(SplitAction action, Weight at, float factor) {
  if (action == SplitAction::take_write) at.set_lead(at.value() - at.shared());
  if (action == SplitAction::add_write) at.set_lead(at.value() - at.shared() + at.lead());
  if (action == SplitAction::write) at.set_value(at.shared() + at.lead());
  if (action == SplitAction::merge) at.set_shared(at.shared() + at.lead());
  if (action > SplitAction::add_update) return 0;

  const float value = at.value();
  const float expected = at.rounded(action == SplitAction::measure_shown ? at.shared() : at.shared() + at.lead());
  // An infinity or a NaN that has stayed is no change. Without branches, a loop over this vectorises.
  const bool has_stayed =
      (value == expected) | ((value != value) & (expected != expected));  // NOLINT(*-bool-conversion)
  float change = Weight::zero_if(has_stayed, value - expected);
  if (action == SplitAction::probe) return change;
  if (action == SplitAction::add_update) {
    change *= factor;
    at.set_lead(at.lead() + change);
  }
  return static_cast<double>(change) * change;
}

/// On the host.
double apply(SplitAction action, const Split& split);

}  // namespace poseidon
