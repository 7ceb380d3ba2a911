// The two ways in which the scheme `sfb` runs.
#pragma once

#include "core/scheme/scheme_type.h"

namespace poseidon {

/// Every worker sends its factors to all the others, and each rebuilds the mean from them.
std::unique_ptr<Scheme> make_factor_scheme(const SchemeContext& context);
/// Every worker sends the rows of its sparse gradient to all the others, and they stay rows.
std::unique_ptr<Scheme> make_sparse_scheme(const SchemeContext& context);

}  // namespace poseidon
