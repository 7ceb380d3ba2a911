"""Takes the sufficient factors out of linear layers, embeddings and attention.

During a call, a layer's `forward` is PyTorch's own code for it, in which `linear` and `embedding` mean the functions
here. So the layer computes what it did in any version, and a use of its weight that passes them by is simply dense.

Forward takes one path whatever the plan is, since a checkpoint's second run must save what its first did.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from poseidon._native import FactorKind
from poseidon.torch._base import engine
from poseidon.torch._base.intercept import Intercept
from poseidon.torch._gradients.slot import Slot, slot_of

_TINY_VALUES = 1024
"""Such a weight crosses a link of 1 Gbit/s in less time than capturing its factors takes."""


def _rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[:-1].numel(), values.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, bias: Tensor | None, slot: Slot) -> Tensor:
        ctx.slot = slot
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight.detach() if x.requires_grad else None)  # See `Slot._recover`.
        if not engine.has_dispatch_mode():  # A selective checkpoint would miss an operator that only some runs have.
            slot.offer_input(x)
        # Detached, the casts stay out of autocast's cache, where a later use would find them without a graph.
        return functional.linear(x, weight.detach(), None if bias is None else bias.detach())

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dy is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        dweight = dy.t().mm(x) if _needs_dense(ctx, x, dy) else None
        dx = None if weight is None else dy.mm((ctx.slot.parameter if torch.is_grad_enabled() else weight).to(dy.dtype))
        return dweight, dx, dy.sum(0) if ctx.needs_input_grad[2] else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int | None, slot: Slot) -> Tensor:
        ctx.slot = slot
        ctx.padding = -1 if padding is None else padding % len(weight)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        return functional.embedding(indices, weight, padding).detach()

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dy is None:
            return None, None, None, None
        indices, dy = ctx.saved_tensors[0].reshape(-1), _rows(dy)
        if ctx.padding >= 0:
            kept = (indices != ctx.padding).nonzero().squeeze(1)
            indices, dy = indices[kept], dy[kept]
        if not _needs_dense(ctx, indices, dy):
            return None, None, None, None
        return torch.ops.aten.embedding_dense_backward(dy, indices, ctx.slot.sums.shape[0], -1, False), None, None, None


def _needs_dense(ctx: Any, x: Tensor, dy: Tensor) -> bool:
    """Offers the factors to the weight's slot. Returns whether autograd must get their product instead."""
    slot: Slot = ctx.slot
    if not (slot.is_attached and slot.parameter.requires_grad) or ctx.next_functions[0][0] is not slot.accumulator:
        return True
    accumulates = engine.will_accumulate(slot.accumulator)
    if not accumulates:
        return accumulates is None
    needs_graph = torch.is_grad_enabled()
    return needs_graph or not slot.take_factors(x, dy)


def _slot_for(weight: Tensor, x: Tensor, bias: Tensor | None, kind: FactorKind) -> Slot | None:
    slot = slot_of(weight)
    if slot is None or slot.kind != kind or not weight.requires_grad or slot.is_under_ddp:
        return None
    has_plain_classes = all(each is None or type(each) in (Tensor, nn.Parameter) for each in (weight, x, bias))
    is_ordinary = has_plain_classes and x.layout == torch.strided and not x.is_nested
    return slot if is_ordinary else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    slot = _slot_for(weight, input, bias, FactorKind.linear)
    if slot is None or (bias is not None and bias.shape != weight.shape[:1]):
        return functional.linear(input, weight, bias)
    # Where PyTorch would save a copy of the input, so does this, and the user may then change the original.
    x, device = input if input.dim() == 2 else _rows(input), input.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    y: Tensor = _Linear.apply(weight, x, bias, slot)
    return y if input.dim() == 2 else y.view(*input.shape[:-1], len(weight))


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    slot = _slot_for(weight, input, None, FactorKind.embedding)
    if slot is None or max_norm is not None or scale_grad_by_freq or sparse:
        return functional.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return _Embedding.apply(weight, input, padding_idx, slot)  # type: ignore[no-any-return]


def _with_names(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _capturing(forward: Callable[..., Any]) -> Callable[..., Any]:
    names = vars(functional) | {"linear": _linear, "embedding": _embedding}
    for name in ("multi_head_attention_forward", "_in_projection", "_in_projection_packed"):
        if getattr(names.get(name), "__globals__", None) is vars(functional):
            names[name] = _with_names(names[name], names)
    return engine.uncompiled(_with_names(forward, forward.__globals__ | {"F": types.SimpleNamespace(**names)}))


_KINDS = {
    nn.Linear.forward: FactorKind.linear,
    nn.MultiheadAttention.forward: FactorKind.linear,
    nn.Embedding.forward: FactorKind.embedding,
}


def _own_forward(layer: nn.Module) -> Any:
    """None if somebody has replaced it."""
    return None if "forward" in vars(layer) else getattr(type(layer), "forward", None)


_FUNCTIONS = functional.linear, functional.embedding


def _may_compute_otherwise() -> bool:
    """Whether anything stands between a layer and the two functions whose gradients are known here."""
    if torch.compiler.is_compiling() or engine.is_transforming() or engine.has_function_mode():
        return True
    return (functional.linear, functional.embedding) != _FUNCTIONS


class _Capture(Intercept):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.module
        if _may_compute_otherwise() or not torch.is_grad_enabled() or _own_forward(layer) not in _KINDS:
            return Intercept.__call__(self, *args, **kwargs)
        vars(layer)["forward"] = types.MethodType(_capturing(type(layer).forward), layer)
        try:
            return Intercept.__call__(self, *args, **kwargs)
        finally:
            vars(layer).pop("forward", None)


def capture(layer: nn.Module, even_if_tiny: bool) -> list[tuple[Tensor, FactorKind]]:
    """Makes the layer offer its factors, if it can. Returns the weights that will have them."""
    kind = _KINDS.get(_own_forward(layer))
    if kind is None or (kind == FactorKind.embedding and layer.sparse):
        return []
    weights = [each for each in layer.parameters(recurse=False) if each.dim() == 2 and each.is_floating_point()]
    if not even_if_tiny and all(each.numel() <= _TINY_VALUES for each in weights):
        return []
    if not _Capture.is_on(layer):
        _Capture(layer)
    return [(each, kind) for each in weights]
