#include "core/math/tensor_view.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace poseidon {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t size_bytes;
};

const TypeFacts& facts_of(DType dtype) {
  static constexpr std::array<TypeFacts, 9> all_types{{{"float32", 4},
                                                       {"float64", 8},
                                                       {"float16", 2},
                                                       {"bfloat16", 2},
                                                       {"int8", 1},
                                                       {"uint8", 1},
                                                       {"int16", 2},
                                                       {"int32", 4},
                                                       {"int64", 8}}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= all_types.size()) throw Error(fmt::format("{} is not a DType", index));
  return all_types[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return facts_of(dtype).size_bytes; }
std::string_view name_of(DType dtype) { return facts_of(dtype).name; }

std::string describe(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }
std::string describe(const ConstTensor& tensor) {
  return fmt::format("{} {}", name_of(tensor.dtype), describe(tensor.shape));
}

void check_shape(const ConstTensor& tensor, std::string_view what) {
  auto size_bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0 || __builtin_mul_overflow(size_bytes, extent, &size_bytes)) {
      throw Error(fmt::format("{} has the impossible shape {}", what, describe(tensor.shape)));
    }
  }
}

void check_tensor(const ConstTensor& tensor, std::string_view what) {
  check_shape(tensor, what);
  if (tensor.data == nullptr && tensor.count() > 0) throw Error(fmt::format("{} has no data", what));
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    throw Error(fmt::format("{} is not aligned for {}", what, name_of(tensor.dtype)));
  }
}

Range even_part(std::size_t count, std::size_t parts, std::size_t index) {
  const auto start_of = [&](std::size_t part) { return part * (count / parts) + std::min(part, count % parts); };
  return {start_of(index), start_of(index + 1)};
}

Bytes bytes_of(const Tensor& tensor, Range range) {
  const std::size_t value_bytes = size_of(tensor.dtype);
  return bytes_of(tensor).subspan(range.begin * value_bytes, range.size() * value_bytes);
}

}  // namespace poseidon
