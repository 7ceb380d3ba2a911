#include "runtime/checkpoint/divergence.h"

#include <cstring>

#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// `infinity` has all bits of the exponent set, as every value has that is not finite.
template <class Bits>
bool has_only_finite_bits(const ConstTensor& tensor, Bits infinity, bool allows_minus_infinity) {
  constexpr auto sign = static_cast<Bits>(Bits{1} << (8 * sizeof(Bits) - 1));
  const auto allowed = static_cast<Bits>(allows_minus_infinity ? sign | infinity : 0);
  const ConstBytes bytes = bytes_of(tensor);
  std::size_t others = 0;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits{};
    std::memcpy(&bits, bytes.data() + at, sizeof(Bits));
    others += (bits & infinity) == infinity && bits != allowed ? 1 : 0;
  }
  return others == 0;
}

}  // namespace

DivergenceCheck::DivergenceCheck(const NamedTensors& start, std::set<std::string> buffers)
    : buffers_(std::move(buffers)) {
  for (const auto& [name, tensor] : start) {
    if (tensor.data != nullptr && !is_sound(name, tensor)) exempt_.insert(name);
  }
}

bool DivergenceCheck::is_sound(const std::string& name, const ConstTensor& tensor) const {
  check_tensor(tensor, '\'' + name + '\'');
  const bool is_buffer = buffers_.contains(name);
  switch (tensor.dtype) {
    case DType::float64:
      return has_only_finite_bits<std::uint64_t>(tensor, 0x7ff0'0000'0000'0000, is_buffer);
    case DType::float32:
      return has_only_finite_bits<std::uint32_t>(tensor, 0x7f80'0000, is_buffer);
    case DType::bfloat16:
      return has_only_finite_bits<std::uint16_t>(tensor, 0x7f80, is_buffer);
    case DType::float16:
      return has_only_finite_bits<std::uint16_t>(tensor, 0x7c00, is_buffer);
    default:
      return true;
  }
}

std::optional<std::string> DivergenceCheck::find(const NamedTensors& model) const {
  for (const auto& [name, tensor] : model) {
    if (!exempt_.contains(name) && !is_sound(name, tensor)) return name;
  }
  return std::nullopt;
}

}  // namespace poseidon
