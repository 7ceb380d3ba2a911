#include "runtime/plan/schemes.h"

#include <algorithm>
#include <array>

#include "core/settings/scheme_list.h"

namespace poseidon {

#define POSEIDON_DECLARE_SCHEME(name) extern const SchemeType name##_scheme;
POSEIDON_FOR_EACH_SCHEME(POSEIDON_DECLARE_SCHEME)

std::span<const SchemeType* const> all_schemes() {
#define POSEIDON_SCHEME_ADDRESS(name) &name##_scheme,
  static constexpr std::array schemes{POSEIDON_FOR_EACH_SCHEME(POSEIDON_SCHEME_ADDRESS)};
  return schemes;
}

const SchemeType* find_scheme(std::string_view name) {
  const auto found = std::ranges::find(all_schemes(), name, &SchemeType::name);
  return found != all_schemes().end() ? *found : nullptr;
}

}  // namespace poseidon
