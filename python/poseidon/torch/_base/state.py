"""A `state_dict` as JSON and named tensors. Nothing is pickled, so reading one runs no code."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poseidon._native import Error
from poseidon._values import ADDABLE
from poseidon.torch._base.tensors import as_bytes, packed, type_name

_MAPPINGS: dict[str, Any] = {"Counter": collections.Counter, "dict": dict}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor that keeps its values in others, as a quantised weight does."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_quantized or is_wrapper(value))


def storable(tensor: Tensor) -> Tensor:
    """A type that the runtime lacks goes as bytes, along one more axis if a value has several."""
    values = packed(tensor).cpu()
    if type_name(values.dtype) in ADDABLE:
        return values
    return as_bytes(values).reshape((*values.shape, *[values.itemsize] * (values.itemsize > 1)))


def restored(memory: bytearray, dtype: torch.dtype, shape: list[int]) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).reshape(shape) if memory else torch.empty(shape, dtype=dtype)


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """What JSON has no word for becomes a list that starts with its kind. Tensors are added to `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, set):  # Its order differs between processes.
        return ["set", *encode(sorted(value, key=repr), path, tensors)[1:]]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return ["array", encode(torch.tensor(np.ascontiguousarray(value).reshape(value.shape)), path, tensors)]
    if isinstance(value, Tensor) and value.is_sparse:
        return ["sparse", encode((value._indices(), value._values(), list(value.shape)), path, tensors)]
    if is_dense(value):
        name = f"{path} ({len(tensors)})" if path in tensors else path
        tensors[name] = storable(value)
        return ["tensor", name, type_name(value.dtype), list(value.shape)]
    for kind, container in _MAPPINGS.items():
        if isinstance(value, container):
            pairs = ([encode(k, path, tensors), encode(each, f"{path}/{k}", tensors)] for k, each in value.items())
            return [kind, *pairs]
    for kind, container in _SEQUENCES.items():
        if isinstance(value, container):
            return [kind, *(encode(each, f"{path}/{k}", tensors) for k, each in enumerate(value))]
    found = f"a {type(value).__name__} of {value.dtype}" if isinstance(value, Tensor) else f"{value!r:.80}"
    raise Error(f"a checkpoint holds ordinary tensors, arrays, numbers, text and collections, but {path} is {found}")


def decode(encoded: Any, tensors: Mapping[str, bytearray]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, *parts = encoded
    if kind == "bytes":
        return bytes.fromhex(parts[0])
    if kind == "tensor":
        name, dtype, shape = parts
        return restored(tensors[name], getattr(torch, dtype), shape)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, tensors): decode(each, tensors) for key, each in parts})
    values = [decode(each, tensors) for each in parts]
    if kind == "sparse":
        return torch.sparse_coo_tensor(*values[0], check_invariants=True)
    return values[0].numpy() if kind == "array" else _SEQUENCES[kind](values)
