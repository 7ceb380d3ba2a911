// A block is a byte for its form, a byte for its largest exponent, and then planes: one byte or two of every value.
#include "core/code/packing.h"

#include <algorithm>
#include <array>

#include "core/math/default_rounding.h"
#include "core/math/half.h"
#include "core/math/vectorised.h"

namespace poseidon {
namespace {

enum class Form : std::uint8_t { zeros, float32, float16, bfloat16, packed_float32, packed_bfloat16 };

using Words = std::array<std::uint32_t, packed_block_values>;
using Halves = std::array<std::uint16_t, packed_block_values>;

/// Four bits say how far an exponent lies below the block's largest. This value of them stands for the exponent 0.
constexpr std::uint32_t zero_exponent = 15;

struct Header {
  Form form = Form::float32;
  std::uint8_t top = 0;
};

/// The upper halves of a block's values.
struct PackedHalves {
  std::array<std::uint8_t, packed_block_values / 2> depths;
  std::array<std::uint8_t, packed_block_values> signs_and_fractions;
};

constexpr std::uint32_t exponent_of(std::uint32_t word) { return (word >> 23) & 0xffU; }
std::uint16_t to_float16(std::uint32_t word) {
  return std::bit_cast<std::uint16_t>(Float16(std::bit_cast<float>(word)));
}
std::uint32_t from_float16(std::uint16_t half) {
  return std::bit_cast<std::uint32_t>(static_cast<float>(std::bit_cast<Float16>(half)));
}

Header shortest_form(const Words& words, bool packs_exponents) {
  std::uint32_t any = 0;
  std::uint32_t top = 0;
  std::uint32_t below_lowest = 0xff;  // The exponent 0 wraps round, and so does not count.
  for (const std::uint32_t word : words) {
    any |= word;
    top = std::max(top, exponent_of(word));
    below_lowest = std::min(below_lowest, exponent_of(word) - 1);
  }
  const bool packs = packs_exponents && top <= below_lowest + zero_exponent;
  const auto header = [&](Form form) { return Header{form, static_cast<std::uint8_t>(top)}; };
  if (any == 0) return header(Form::zeros);
  if ((any & 0xffffU) == 0) return header(packs ? Form::packed_bfloat16 : Form::bfloat16);
  if ((any & 0x1fffU) == 0) {
    std::uint32_t lost = 0;
    for (const std::uint32_t word : words) lost |= word ^ from_float16(to_float16(word));
    if (lost == 0) return header(Form::float16);
  }
  return header(packs ? Form::packed_float32 : Form::float32);
}

PackedHalves pack_upper_halves(const Words& words, std::uint32_t top) {
  const auto depth = [&](std::uint32_t word) {
    return blend(exponent_of(word) == 0, zero_exponent, top - exponent_of(word));
  };
  PackedHalves packed;
  for (std::size_t i = 0; i < packed.depths.size(); ++i) {
    packed.depths[i] = static_cast<std::uint8_t>(depth(words[i]) | (depth(words[i + packed.depths.size()]) << 4));
  }
  for (std::size_t i = 0; i < words.size(); ++i) {
    packed.signs_and_fractions[i] = static_cast<std::uint8_t>(((words[i] >> 24) & 0x80U) | ((words[i] >> 16) & 0x7fU));
  }
  return packed;
}

void unpack_upper_halves(const PackedHalves& packed, std::uint32_t top, Words& words) {
  const auto exponent = [&](std::uint32_t depth) { return blend(depth == zero_exponent, 0, (top - depth) << 23); };
  for (std::size_t i = 0; i < packed.depths.size(); ++i) {
    const std::uint32_t depths = packed.depths[i];
    words[i] = exponent(depths & 0xfU);
    words[i + packed.depths.size()] = exponent(depths >> 4);
  }
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::uint32_t byte = packed.signs_and_fractions[i];
    words[i] |= ((byte & 0x80U) << 24) | ((byte & 0x7fU) << 16);
  }
}

template <class Take>
Halves halves_of(const Words& words, Take take) {
  Halves halves;
  for (std::size_t i = 0; i < words.size(); ++i) halves[i] = static_cast<std::uint16_t>(take(words[i]));
  return halves;
}

}  // namespace

POSEIDON_VECTORISED
std::size_t pack(std::span<const float> values, bool packs_exponents, Bytes code) {
  const DefaultRounding rounding;
  std::byte* next = code.data();
  const auto put = [&](const auto& plane) {
    std::memcpy(next, &plane, sizeof(plane));
    next += sizeof(plane);
  };
  for (; values.size() >= packed_block_values; values = values.subspan(packed_block_values)) {
    Words words;
    std::memcpy(words.data(), values.data(), sizeof(words));
    const Header header = shortest_form(words, packs_exponents);
    const Form form = header.form;
    put(header);
    if (form == Form::float32) put(words);
    if (form == Form::float16) put(halves_of(words, to_float16));
    if (form == Form::bfloat16) put(halves_of(words, [](std::uint32_t word) { return word >> 16; }));
    if (form == Form::packed_float32 || form == Form::packed_bfloat16) put(pack_upper_halves(words, header.top));
    if (form == Form::packed_float32) put(halves_of(words, [](std::uint32_t word) { return word; }));
  }
  return std::ranges::copy(std::as_bytes(values), next).out - code.data();
}

POSEIDON_VECTORISED
ConstBytes unpack(ConstBytes code, std::span<float> values) {
  const DefaultRounding rounding;
  const auto take = [&](auto& plane) {
    std::memcpy(&plane, code.first(sizeof(plane)).data(), sizeof(plane));
    code = code.subspan(sizeof(plane));
  };
  for (; values.size() >= packed_block_values; values = values.subspan(packed_block_values)) {
    Words words{};
    const auto add_halves = [&](auto widen) {
      Halves halves;
      take(halves);
      for (std::size_t i = 0; i < words.size(); ++i) words[i] |= widen(halves[i]);
    };
    Header header;
    take(header);
    const Form form = header.form;
    if (form == Form::float32) take(words);
    if (form == Form::float16) add_halves(from_float16);
    if (form == Form::bfloat16) add_halves([](std::uint32_t half) { return half << 16; });
    if (form == Form::packed_float32 || form == Form::packed_bfloat16) {
      PackedHalves packed;
      take(packed);
      unpack_upper_halves(packed, header.top, words);
    }
    if (form == Form::packed_float32) add_halves([](std::uint32_t half) { return half; });
    std::memcpy(values.data(), words.data(), sizeof(words));
  }
  std::ranges::copy(code.first(values.size_bytes()), std::as_writable_bytes(values).begin());
  return code.subspan(values.size_bytes());
}

bool look_16_bit(const ConstTensor& values) {
  if (values.dtype != DType::float32 || values.count() == 0) return false;
  Words sample;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    // By a prime, so that the sample does not keep to a few columns.
    sample[i] = std::bit_cast<std::uint32_t>(static_cast<const float*>(values.data)[i * 2654435761U % values.count()]);
  }
  const Form form = shortest_form(sample, /*packs_exponents=*/false).form;
  return form == Form::float16 || form == Form::bfloat16;
}

}  // namespace poseidon
