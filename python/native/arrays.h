// Arrays come through DLPack or the buffer protocol. One that does not fit is refused, and never copied.
#pragma once

#include <nanobind/ndarray.h>
#include <poseidon/gpu.h>
#include <poseidon/tensor.h>

#include <optional>
#include <string>

namespace poseidon::python {

using Array = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
using ConstArray = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu, nanobind::ro>;
/// These may lie on a GPU.
using PlacedArray = nanobind::ndarray<nanobind::c_contig>;
using ConstPlacedArray = nanobind::ndarray<nanobind::c_contig, nanobind::ro>;

Tensor view_of(const Array& array);
ConstTensor view_of(const ConstArray& array);
/// A `cudaStream_t` for work on a GPU, and nothing for work on the host.
using StreamHandle = std::optional<std::uintptr_t>;
inline Stream stream_at(StreamHandle handle) { return reinterpret_cast<Stream>(handle.value_or(0)); }

/// Without a stream, they throw unless the array is in host memory. What should be on a GPU, the runtime checks.
Tensor view_of(const PlacedArray& array, StreamHandle stream);
ConstTensor view_of(const ConstPlacedArray& array, StreamHandle stream);

/// From a name such as "float32".
DType dtype_named(const std::string& name);

}  // namespace poseidon::python
