// The runtime's one door to the schemes that core/settings/scheme_list.h names.
#pragma once

#include <span>
#include <string_view>

#include "core/scheme/scheme_type.h"

namespace poseidon {

std::span<const SchemeType* const> all_schemes();
/// Null if no scheme has that name, as for "auto".
const SchemeType* find_scheme(std::string_view name);
/// The scheme that suits every layer and cluster. The others are measured against it, and the collectives use it.
inline const SchemeType& plain_allreduce() { return *find_scheme("allreduce"); }

}  // namespace poseidon
