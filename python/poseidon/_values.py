"""Between the values that users give to a collective, and the arrays that the runtime takes."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poseidon._arrays import as_bytes, export
from poseidon._native import Error

ADDABLE = {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64"}


class Copy(NamedTuple):
    """A contiguous copy of a user's value."""

    values: Any
    """A NumPy array or a tensor."""
    library: Any
    """`numpy` or `torch`, which agree on the few calls that are made here."""
    restore: Callable[[Any], Any]
    """Makes a result the kind of thing that the user gave."""

    @property
    def type_name(self) -> str:
        return str(self.values.dtype).removeprefix("torch.")


def copy_of(value: object) -> Copy:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            raise Error("the collectives take dense tensors only")
        values = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        return Copy(values, torch, lambda result: result.to(value.device))
    array = np.asarray(value).copy(order="C")
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise Error(f"the collectives take numbers, arrays of numbers and tensors, but got {value!r:.80}")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is not None and tensorflow.is_tensor(value):
        return Copy(array, np, tensorflow.convert_to_tensor)
    if isinstance(value, np.generic):
        return Copy(array, np, lambda result: result[()])
    return Copy(array, np, lambda result: result.tolist() if isinstance(value, int | float | complex) else result)


def for_adding(copy: Copy, op: str) -> Copy:
    """As in NumPy, a sum of booleans is a count, and a mean of integers is a float."""
    is_whole = copy.type_name.startswith(("int", "uint", "bool"))
    if is_whole and op == "mean":
        dtype = copy.library.float64
    elif copy.type_name == "bool" and op == "sum":
        dtype = copy.library.int64
    elif copy.type_name in ADDABLE or copy.type_name == "bool":
        return copy
    else:
        raise Error(f"allreduce cannot take values of type {copy.type_name}")
    return copy._replace(values=copy.library.asarray(copy.values, dtype=dtype))


def exposed(copy: Copy, values: Any) -> Any:
    """The runtime's view of `values`, which has the copy's type. A type that it does not know goes as bytes."""
    if isinstance(values, np.ndarray):
        return export(values) if copy.type_name in ADDABLE else as_bytes(values)
    return values if copy.type_name in ADDABLE else values.reshape(-1).view(copy.library.uint8)
