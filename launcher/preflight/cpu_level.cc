#include "launcher/preflight/cpu_level.h"

#include <algorithm>
#include <array>

#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

constexpr auto rising_cpu_levels = std::to_array<std::string_view>({"default", "avx2", "avx512"});

}  // namespace

std::string own_cpu_level(const Environment& environment) {
  if (std::string set = value_of(environment, cpu_level_variable); std::ranges::count(rising_cpu_levels, set) > 0)
    return set;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("fma")) return "default";
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    return "avx512";
  if (__builtin_cpu_supports("avx2")) return "avx2";
#endif
  return "default";
}

std::string lowest_cpu_level(const std::set<std::string>& levels) {
  const auto lowest = std::ranges::find_first_of(rising_cpu_levels, levels);
  return std::string(lowest != rising_cpu_levels.end() ? *lowest : rising_cpu_levels.front());
}

}  // namespace poseidon::launcher
