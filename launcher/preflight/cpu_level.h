// PyTorch picks its kernels by the CPU's vector instructions, and its optimizers round differently with each set.
// Workers on unlike CPUs would drift apart, so all are held to the lowest *level* among them.
#pragma once

#include <set>
#include <string>

#include "core/settings/config.h"

namespace poseidon::launcher {

constexpr const char* cpu_level_variable = "ATEN_CPU_CAPABILITY";

/// What PyTorch would use on this host: "default", "avx2" or "avx512".
std::string own_cpu_level(const Environment& environment);

std::string lowest_cpu_level(const std::set<std::string>& levels);

}  // namespace poseidon::launcher
