#include "python/native/arrays.h"

#include <map>

namespace poseidon::python {
namespace {

DType dtype_from(const nanobind::dlpack::dtype& dtype) {
  using Code = nanobind::dlpack::dtype_code;
  static const std::map<Code, const char*> families{
      {Code::Int, "int"}, {Code::UInt, "uint"}, {Code::Float, "float"}, {Code::Bfloat, "bfloat"}};
  // NumPy cannot export bfloat16, and the runtime has no uint16.
  if (static_cast<Code>(dtype.code) == Code::UInt && dtype.bits == 16) return DType::bfloat16;
  const auto family = families.find(static_cast<Code>(dtype.code));
  if (family == families.end()) throw Error("Poseidon takes only integers and floating-point numbers");
  return dtype_named(family->second + std::to_string(dtype.bits));
}

template <class View>
View view_as(const auto& array, bool on_gpu) {
  if (!on_gpu && array.device_type() != nanobind::device::cpu::value) {
    throw Error("a model in host memory was given a tensor that is not");
  }
  return {array.data(), dtype_from(array.dtype()), {array.shape_ptr(), array.shape_ptr() + array.ndim()}};
}

}  // namespace

Tensor view_of(const Array& array) { return view_as<Tensor>(array, false); }
ConstTensor view_of(const ConstArray& array) { return view_as<ConstTensor>(array, false); }
Tensor view_of(const PlacedArray& array, StreamHandle stream) { return view_as<Tensor>(array, stream.has_value()); }
ConstTensor view_of(const ConstPlacedArray& array, StreamHandle stream) {
  return view_as<ConstTensor>(array, stream.has_value());
}

DType dtype_named(const std::string& name) {
  for (int number = 0; number <= static_cast<int>(DType::int64); ++number) {
    if (name_of(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  throw Error("Poseidon cannot add values of type " + name);
}

}  // namespace poseidon::python
