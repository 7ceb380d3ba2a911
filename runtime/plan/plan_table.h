// The plan as the chief prints it. It fits on a screen for any model.
#pragma once

#include "runtime/plan/plan.h"

namespace poseidon {

/// One row a layer, if there is room. Otherwise layers that differ only in the numbers in their names share a row. If
/// there are still too many rows, those of the largest weights stay, and the rest are summed up by scheme.
std::string format_plan(std::span<const Layer> layers, std::span<const Choice> choices, const CostModel& costs);

}  // namespace poseidon
