"""Takes the sufficient factors out of layers that run eagerly.

During a call, the `forward` of one of PyTorch's own layers is PyTorch's code for it, in which `linear` and `embedding`
mean the functions here. Any other layer runs its `forward` under a function mode, which sees the same calls. So a layer
computes what it did in any version, and a use of its weight that passes them by is simply dense.

Forward takes one path whatever the plan is, since a checkpoint's second run must save what its first did.
"""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from poseidon._native import FactorKind
from poseidon.torch._base import engine
from poseidon.torch._base.intercept import Intercept
from poseidon.torch._gradients.slot import Slot, slot_of
from poseidon.torch._gradients.uses import Form, Use, factors_of, product_of, rows, use_in


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, bias: Tensor | None, slot: Slot, form: Form) -> Tensor:
        ctx.slot, ctx.form = slot, form
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight.detach() if x.requires_grad else None)  # See `Slot._recover`.
        # A selective checkpoint would miss an operator that only some runs have.
        if form is Form.LINEAR and not engine.has_dispatch_mode():
            slot.offer_input(x)
        # Detached, the casts stay out of autocast's cache, where a later use would find them without a graph.
        matrix = weight.detach() if form is Form.LINEAR else weight.detach().t()
        return functional.linear(x, matrix, None if bias is None else bias.detach())

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dy is None:
            return None, None, None, None, None
        x, weight = ctx.saved_tensors
        dweight, dx = _gradient(ctx, ctx.form, x, dy, None), None
        if weight is not None:
            weight = (ctx.slot.parameter if torch.is_grad_enabled() else weight).to(dy.dtype)
            dx = dy.mm(weight if ctx.form is Form.LINEAR else weight.t())
        return dweight, dx, dy.sum(0) if ctx.needs_input_grad[2] else None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int | None, slot: Slot) -> Tensor:
        ctx.slot, ctx.padding = slot, padding
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        return functional.embedding(indices, weight, padding).detach()

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (
            None if dy is None else _gradient(ctx, Form.LOOKUP, ctx.saved_tensors[0], dy, ctx.padding),
            None,
            None,
            None,
        )


def _gradient(ctx: Any, form: Form, x: Tensor, dy: Tensor, padding: int | None) -> Tensor | None:
    height = ctx.slot.sums.shape[0]
    x, dy = factors_of(form, x, dy, padding, height)
    return product_of(x, dy, height) if needs_product(ctx.slot, ctx.next_functions[0][0], x, dy) else None


def needs_product(slot: Slot, next_node: Node | None, x: Tensor, dy: Tensor) -> bool:
    """Offers the factors to the weight's slot. Returns whether `next_node` must get their product instead."""
    if not (slot.is_attached and slot.parameter.requires_grad) or next_node is not slot.accumulator:
        return True
    accumulates = engine.will_accumulate(slot.accumulator)
    if not accumulates:
        return accumulates is None
    needs_graph = torch.is_grad_enabled()
    return needs_graph or not slot.take_factors(x, dy)


def slot_for(weight: Tensor, form: Form) -> Slot | None:
    slot = slot_of(weight)
    is_wanted = slot is not None and form.suits(slot.kind) and weight.requires_grad and not slot.is_under_ddp
    return slot if is_wanted and type(weight) in (Tensor, nn.Parameter) else None


def _captured(use: Use) -> Tensor | None:
    """The call's result, unless its weight can have no factors from it."""
    form, input, weight, bias, padding = use
    if (transposed := engine.transposed_leaf(weight)) is not None and (flipped := form.of_transpose()):
        form, weight = flipped, transposed
    slot = slot_for(weight, form)
    if slot is None or slot.owner.keeps_gradients or not torch.is_grad_enabled():
        return None
    has_plain_classes = all(each is None or type(each) in (Tensor, nn.Parameter) for each in (input, bias))
    if not has_plain_classes or input.layout != torch.strided or input.is_nested:
        return None
    if form is Form.LOOKUP:
        return _Lookup.apply(weight, input, padding, slot)  # type: ignore[no-any-return]
    width = weight.shape[0 if form is Form.LINEAR else 1]
    if input.dim() == 0 or (bias is not None and bias.shape != (width,)):
        return None
    # Where PyTorch would save a copy of the input, so does this, and the user may then change the original.
    x, device = input if input.dim() == 2 else rows(input), input.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    y: Tensor = _Product.apply(weight, x, bias, slot, form)
    return y if input.dim() == 2 else y.view(*input.shape[:-1], width)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    use = use_in(function, args, kwargs)
    result = None if use is None else _captured(use)
    return function(*args, **kwargs) if result is None else result


_FUNCTIONS: dict[str, Callable[..., Any]] = {"linear": functional.linear, "embedding": functional.embedding}
_PYTORCHS_FORWARDS = nn.Linear.forward, nn.MultiheadAttention.forward, nn.Embedding.forward


def _with_names(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _capturing(forward: Callable[..., Any]) -> Callable[..., Any]:
    names = vars(functional) | {name: functools.partial(_call, function) for name, function in _FUNCTIONS.items()}
    for name in ("multi_head_attention_forward", "_in_projection", "_in_projection_packed"):
        if getattr(names.get(name), "__globals__", None) is vars(functional):
            names[name] = _with_names(names[name], names)
    return engine.uncompiled(_with_names(forward, forward.__globals__ | {"F": types.SimpleNamespace(**names)}))


class _CapturingMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_use = not torch.compiler.is_compiling() and use_in(func, args, kwargs or {}) is not None
        if is_use and not engine.is_transforming() and not _is_in_inner_checkpoint():
            return _call(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def _is_in_inner_checkpoint() -> bool:
    """One within the layer's `forward`. Its second run will have no mode, and must save what its first did."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_call_in_mode":
        if frame.f_globals is vars(checkpoint):
            return True
        frame = frame.f_back
    return False


def _may_compute_otherwise() -> bool:
    """Whether anything stands between a layer and the functions whose gradients are known here."""
    if torch.compiler.is_compiling() or engine.is_transforming() or engine.has_function_mode(_CapturingMode):
        return True
    return functional.linear is not _FUNCTIONS["linear"] or functional.embedding is not _FUNCTIONS["embedding"]


def _skip_useless_factors(layer: nn.Module, args: Sequence[Any]) -> bool:
    """Returns True for a small linear layer whose factors would be many times its size, so that no plan takes them.

    Capturing them would cost more than the copy of its gradient that it saves. This goes by shapes alone.
    """
    if type(layer) is not nn.Linear or not args or type(args[0]) is not Tensor or not layer.in_features:
        return False
    count, size = args[0].numel() // layer.in_features, layer.in_features * layer.out_features
    if count < 512 or size > 1 << 18 or count * (layer.in_features + layer.out_features) < 4 * size:
        return False
    slot = slot_for(layer.weight, Form.LINEAR)
    if slot is None or slot.kind != FactorKind.linear or slot.owner.needs_all_factors:
        return False
    slot.owner.count_rows(slot.key, count)
    return True


class _Capture(Intercept):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.module
        if _may_compute_otherwise() or not torch.is_grad_enabled() or _skip_useless_factors(layer, args):
            return Intercept.__call__(self, *args, **kwargs)
        if "forward" in vars(layer) or type(layer).forward not in _PYTORCHS_FORWARDS:
            return self._call_in_mode(args, kwargs)
        vars(layer)["forward"] = types.MethodType(_capturing(type(layer).forward), layer)
        try:
            return Intercept.__call__(self, *args, **kwargs)
        finally:
            vars(layer).pop("forward", None)

    @engine.uncompiled
    def _call_in_mode(self, args: Any, kwargs: Any) -> Any:
        with _CapturingMode():
            return Intercept.__call__(self, *args, **kwargs)


def capture(layer: nn.Module) -> None:
    """Makes the layer offer its factors."""
    if not _Capture.is_on(layer):
        _Capture(layer)
