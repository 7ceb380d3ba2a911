"""Reads a gradient's sufficient factors from the operations that produce it. Their product is then never run."""

import itertools
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from poseidon.tensorflow._base.graphs import Tensor

# All that a regulariser's gradient is made of, besides scalar constants and its variable.
_ELEMENTWISE = frozenset(
    {"Abs", "AddN", "AddV2", "Cast", "Fill", "Identity", "Mul", "Neg", "RealDiv", "Reshape", "Sign", "Square", "Tile"}
)
_LARGEST_CONSTANT = 8  # A shape.


@dataclass
class Summands:
    """The parts whose sum is a gradient."""

    factors: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each stands for `leftᵀ right`, over all axes but the last."""
    dense: list[Tensor] = field(default_factory=list)
    common: list[Tensor] = field(default_factory=list)
    """Made of constants and variables that are equal on all workers, as a regulariser's is."""
    recipe: int = 0
    """A checksum of how `common` is made."""


def _factors_of(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    op = tensor.op
    if op.type in ("Cast", "Identity"):
        return _factors_of(op.inputs[0]) if op.inputs[0].dtype.is_floating else None
    if op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b"):
        return op.inputs[0], op.inputs[1]
    if op.type == "Reshape" and op.inputs[0].op.type == "Sum":
        product, axes = op.inputs[0].op.inputs
        is_batched = product.op.type == "BatchMatMulV2" and axes.op.type == "BroadcastGradientArgs"
        if is_batched and product.op.get_attr("adj_x") and not product.op.get_attr("adj_y"):
            left, right = product.op.inputs
            is_whole = left.shape.rank == right.shape.rank and product.shape[-2:] == tensor.shape
            return (left, right) if is_whole and left.shape.rank is not None else None
    return None


def _recipe_of(tensor: Tensor, handles: Mapping[int, int]) -> str | None:
    """None if the tensor depends on anything but small constants and these variables."""
    op = tensor.op
    if id(tensor) in handles:
        return f"variable {handles[id(tensor)]}"
    if op.type == "Const":
        return str(op.get_attr("value")) if tensor.shape.num_elements() <= _LARGEST_CONSTANT else None
    if op.type not in _ELEMENTWISE and op.type != "ReadVariableOp":
        return None
    inputs = list(itertools.takewhile(bool, (_recipe_of(each, handles) for each in op.inputs)))
    return f"{op.type} {tensor.dtype.name} ({', '.join(map(str, inputs))})" if len(inputs) == len(op.inputs) else None


def _flatten_sum(tensor: Tensor) -> list[Tensor]:
    op = tensor.op
    if op.type in ("AddN", "AddV2", "Identity") and all(each.shape == tensor.shape for each in op.inputs):
        return [summand for each in op.inputs for summand in _flatten_sum(each)]
    return [tensor]


def _handles_of(variables: Collection[Any], graph: Any) -> dict[int, int]:
    """The tensors through which the graph reads these variables, each with its variable's index."""
    handles = (each.handle if hasattr(each, "handle") else each.op.outputs[0] for each in variables)
    outside = {id(handle): index for index, handle in enumerate(handles)}
    captures = getattr(graph, "captures", ())
    return outside | {id(inner): outside[id(outer)] for outer, inner in captures if id(outer) in outside}


def summands_of(gradient: Tensor, equal_variables: Collection[Any]) -> Summands:
    """`equal_variables` are the same on every worker. A gradient without factors is left in one piece."""
    found = Summands()
    if tf.is_symbolic_tensor(gradient) and gradient.shape.rank == 2 and gradient.dtype.is_floating:
        handles = _handles_of(equal_variables, gradient.graph)
        for summand in _flatten_sum(gradient):
            if pair := _factors_of(summand):
                found.factors.append(pair)
            elif recipe := _recipe_of(summand, handles):
                found.common.append(summand)
                found.recipe = zlib.crc32(recipe.encode(), found.recipe)
            else:
                found.dense.append(summand)
    return found if found.factors else Summands(dense=[gradient])
