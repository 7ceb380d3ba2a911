// The two 16-bit floating-point types. The conversions have no branches, so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace poseidon {

/// All ones where the condition holds, else zero.
constexpr std::uint32_t mask_if(bool condition) { return 0U - static_cast<std::uint32_t>(condition); }
constexpr std::uint32_t blend(bool condition, std::uint32_t yes, std::uint32_t no) {
  return (yes & mask_if(condition)) | (no & ~mask_if(condition));
}

/// IEEE binary16: a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction.
class Float16 {
 public:
  Float16() = default;

  /// Rounds to the nearest, and ties to even.
  explicit Float16(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffffU;
    const std::uint32_t normal = (magnitude - rebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    // The last place of a float32 near 0.5 is worth 2^-24, as a subnormal's is here, so the addition does the rounding.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    std::uint32_t result = blend(magnitude < std::bit_cast<std::uint32_t>(0x1p-14F), subnormal, normal);
    result = blend(magnitude >= std::bit_cast<std::uint32_t>(0x1p16F), 0x7c00U, result);
    result = blend(magnitude > 0x7f800000U, 0x7e00U, result);
    bits_ = static_cast<std::uint16_t>(result | ((bits >> 16) & 0x8000U));
  }

  explicit operator float() const {
    const std::uint32_t magnitude = bits_ & 0x7fffU;
    const float subnormal = static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F;
    std::uint32_t result = (magnitude << 13) + rebias;
    result = blend(magnitude < 0x400U, std::bit_cast<std::uint32_t>(subnormal), result);
    result |= mask_if(magnitude >= 0x7c00U) & 0x7f800000U;
    return std::bit_cast<float>(result | ((bits_ & 0x8000U) << 16));
  }

 private:
  static constexpr std::uint32_t rebias = (127U - 15U) << 23;
  std::uint16_t bits_;
};

/// The upper half of a float32.
class BFloat16 {
 public:
  BFloat16() = default;

  /// Rounds to the nearest, and ties to even.
  explicit BFloat16(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    bits_ = static_cast<std::uint16_t>(blend((bits & 0x7fffffffU) > 0x7f800000U, bits | 0x400000U, rounded) >> 16);
  }

  explicit operator float() const { return std::bit_cast<float>(static_cast<std::uint32_t>(bits_) << 16); }

 private:
  std::uint16_t bits_;
};

}  // namespace poseidon
