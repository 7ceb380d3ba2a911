// SplitMix64. The standard library's distributions differ between its versions, and every host must draw alike.
#pragma once

#include <cstdint>

namespace worker {

class Random {
 public:
  enum class Use : std::uint8_t { order, weights };

  /// Each use has its own streams: one an epoch, or one a layer.
  Random(std::uint64_t seed, Use use, std::uint64_t stream)
      : state_(mix(mix(seed) + 2 * stream + static_cast<std::uint64_t>(use))) {}

  /// In [0, bound). The remainder's bias is below 2^-32 for any count of samples.
  std::uint64_t below(std::uint64_t bound) { return next() % bound; }

  /// In [-1, 1).
  float symmetric() { return static_cast<float>(static_cast<std::int32_t>(next() >> 40)) * 0x1p-23F - 1; }

 private:
  static std::uint64_t mix(std::uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  std::uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }

  std::uint64_t state_;
};

}  // namespace worker
