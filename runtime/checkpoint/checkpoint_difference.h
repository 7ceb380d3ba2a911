// What a worker's checkpoint has that the chief's lacks. Workers find that out from checksums, so that what they have
// in common never travels.
#pragma once

#include <poseidon/checkpoint.h>

#include "core/base/bytes.h"

namespace poseidon {

/// The names, types, shapes and checksums of the tensors, and the checksums of the notes.
ByteString summary_of(const Checkpoint& checkpoint);

/// Takes the summaries of `mine` and of the chief's. The result points to the tensors of `mine`.
Checkpoint::Difference difference_of(const Checkpoint& mine, ConstBytes my_summary, ConstBytes chiefs_summary);

/// Turns the chief's checkpoint into the worker's.
void apply_difference(const Checkpoint::Difference& difference, Checkpoint& checkpoint);

}  // namespace poseidon
