"""The calls whose gradient for a weight is a product of factors, and those factors as the runtime takes them."""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from poseidon._native import FactorKind


class Form(enum.Enum):
    LINEAR = "y = x @ weight.T"
    TRANSPOSED = "y = x @ weight"
    LOOKUP = "y = weight[x]"

    def of_transpose(self) -> "Form | None":
        """What the call does with a weight if it is given the weight's transpose."""
        return {Form.LINEAR: Form.TRANSPOSED, Form.TRANSPOSED: Form.LINEAR}.get(self)

    def suits(self, kind: FactorKind) -> bool:
        return kind in (FactorKind.embedding if self is Form.LOOKUP else FactorKind.linear, FactorKind.tied)


class Use(NamedTuple):
    """Its members are tensors, or the nodes that stand for them in a graph."""

    form: Form
    x: Any
    weight: Any
    bias: Any = None
    padding: int | None = None


def _linear(input: Any, weight: Any, bias: Any = None) -> Use:
    return Use(Form.LINEAR, input, weight, bias)


def _addmm(input: Any, mat1: Any, mat2: Any) -> Use:
    return Use(Form.TRANSPOSED, mat1, mat2, input)


def _matmul(input: Any, other: Any, /) -> Use:
    return Use(Form.TRANSPOSED, input, other)


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Use | None:
    is_plain = max_norm is None and not scale_grad_by_freq and not sparse and isinstance(padding_idx, int | None)
    return Use(Form.LOOKUP, input, weight, None, padding_idx) if is_plain else None


_READERS: dict[object, Callable[..., Use | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, operator.matmul], _matmul),
}


def use_in(function: object, args: Any, kwargs: Any) -> Use | None:
    reader = _READERS.get(function)
    try:
        return reader and reader(*args, **kwargs)
    except TypeError:  # It has an argument that changes the gradient, such as `alpha`.
        return None


def rows(values: Tensor) -> Tensor:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def factors_of(form: Form, x: Tensor, dy: Tensor, padding: int | None, height: int) -> tuple[Tensor, Tensor]:
    """Takes matrices, or for a lookup any shape. `height` is the weight's."""
    if form is not Form.LOOKUP:
        return (x, dy) if form is Form.LINEAR else (dy, x)
    indices, dy = x.reshape(-1), rows(dy)
    if padding is None:
        return indices, dy
    if dy.is_cuda:  # To leave those rows out, the host would have to wait for their count.
        return indices, dy.masked_fill((indices == padding % height).unsqueeze(1), 0)
    kept = (indices != padding % height).nonzero().squeeze(1)
    return indices[kept], dy[kept]


def product_of(x: Tensor, dy: Tensor, height: int) -> Tensor:
    """The weight's gradient, as autograd would compute it."""
    if x.is_floating_point():
        return dy.t().mm(x)
    return torch.ops.aten.embedding_dense_backward(dy, x, height, -1, False)  # type: ignore[no-any-return]
