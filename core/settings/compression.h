// What the setting `compression` comes to in a running job.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>

namespace poseidon {

/// All zero bytes are none.
struct alignas(std::uint32_t) Compression {
  /// For each value. With 0, all is exact.
  std::uint16_t bits = 0;
  /// With 0, gradients travel. Otherwise the optimizers' updates do, once in so many steps.
  std::uint16_t period = 0;

  [[nodiscard]] bool of_updates() const { return period > 0; }
  bool operator==(const Compression&) const = default;

  /// As in "updates at 1 bit, every 2 steps".
  [[nodiscard]] std::string describe() const {
    if (bits == 0) return "off";
    return fmt::format("{} at {} bit{}{}", of_updates() ? "updates" : "gradients", bits, bits == 1 ? "" : "s",
                       period > 1 ? fmt::format(", every {} steps", period) : "");
  }
};

}  // namespace poseidon
