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

/// A `cudaStream_t` for work on a GPU, and nothing for work on the host.
using StreamHandle = std::optional<std::uintptr_t>;
inline Stream stream_at(StreamHandle handle) { return reinterpret_cast<Stream>(handle.value_or(0)); }

/// From a name such as "float32".
DType dtype_named(const std::string& name);
DType dtype_from(const nanobind::dlpack::dtype& dtype);

/// Without a stream, it throws unless the array is in host memory. What should be on a GPU, the runtime checks.
template <class AnyArray>
std::conditional_t<AnyArray::ReadOnly, ConstTensor, Tensor> view_of(const AnyArray& array, StreamHandle stream = {}) {
  if (!stream && array.device_type() != nanobind::device::cpu::value) {
    throw Error("a model in host memory was given a tensor that is not");
  }
  return {array.data(), dtype_from(array.dtype()), {array.shape_ptr(), array.shape_ptr() + array.ndim()}};
}

}  // namespace poseidon::python
