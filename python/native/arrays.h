// Arrays come through DLPack or the buffer protocol. One that does not fit is refused, and never copied.
#pragma once

#include <nanobind/ndarray.h>
#include <poseidon/tensor.h>

#include <string>

namespace poseidon::python {

using Array = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
using ConstArray = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu, nanobind::ro>;

Tensor view_of(const Array& array);
ConstTensor view_of(const ConstArray& array);

/// From a name such as "float32".
DType dtype_named(const std::string& name);

}  // namespace poseidon::python
