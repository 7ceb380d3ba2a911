"""Puts arrays into JSON, for the workers' messages and a checkpoint's notes."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from poseidon._arrays import Array, as_bytes

Packed = tuple[str, Sequence[int], Any]
"""The type, the shape, and the values in Base64."""


def packed(values: Any) -> Packed:
    array = np.asarray(values)
    if array.dtype.kind in "OS":
        return "string", array.shape, [base64.b64encode(each).decode() for each in array.flat]
    return array.dtype.name, array.shape, base64.b64encode(as_bytes(array).data).decode()


def unpacked(values: Packed) -> Array:
    dtype, shape, text = values
    if dtype == "string":
        return np.array([base64.b64decode(each) for each in text], object).reshape(shape)
    return np.frombuffer(base64.b64decode(text), tf.as_dtype(dtype).as_numpy_dtype).reshape(shape)
