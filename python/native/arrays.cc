#include "python/native/arrays.h"

#include <map>

namespace poseidon::python {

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

DType dtype_named(const std::string& name) {
  for (int number = 0; number <= static_cast<int>(DType::int64); ++number) {
    if (name_of(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  throw Error("Poseidon cannot add values of type " + name);
}

}  // namespace poseidon::python
