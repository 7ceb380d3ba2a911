"""Which of a model's weights have factors, and why the others have none."""

import sys
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

from poseidon._native import FactorKind
from poseidon.torch._base import engine
from poseidon.torch._gradients import compiled
from poseidon.torch._gradients.capture import capture

Layer = TypeVar("Layer", bound=type[nn.Module])

_TINY_VALUES = 1024
"""Such a weight crosses a link of 1 Gbit/s in less time than capturing its factors takes."""

_kinds: dict[type, FactorKind] = {
    nn.Linear: FactorKind.linear,
    nn.MultiheadAttention: FactorKind.linear,
    nn.Embedding: FactorKind.embedding,
}


def register_layer(layer_class: Layer, kind: Literal["linear", "embedding"] = "linear") -> Layer:
    """Lets the weight matrices of this class and its subclasses travel as factors. Call it before wrapping the model.

    It changes no result. Poseidon watches the layer's `forward`, and finds the factors wherever that passes a weight to
    `F.linear`, `addmm` or `matmul`, or with `kind="embedding"` to `F.embedding`. It can be a class's decorator.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module)):
        raise TypeError(f"register_layer takes a subclass of nn.Module, and not {layer_class!r}")
    if kind not in ("linear", "embedding"):
        raise ValueError(f"kind is {kind!r}, but must be 'linear' or 'embedding'")
    _kinds[layer_class] = FactorKind[kind]
    return layer_class


class Finding(NamedTuple):
    kind: FactorKind
    reason: str
    """For the plan, in case the weight has no factors after all."""


def _kind_of(layer: nn.Module) -> FactorKind:
    if isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())):
        return FactorKind.linear
    return next((_kinds[each] for each in type(layer).__mro__ if each in _kinds), FactorKind.none)


def _obstacle(layer: nn.Module, name: str, weight: Tensor, even_if_tiny: bool) -> str | None:
    if weight.dim() != 2:
        return "a convolution" if isinstance(layer, _ConvNd) and weight.dim() > 2 else "not a matrix"
    if not weight.is_floating_point():
        return "complex"
    if isinstance(layer, ParametrizationList) or name in ("weight_g", "weight_v", "weight_orig"):
        return "reparametrised"
    if _kind_of(layer) == FactorKind.none:
        return f"{type(layer).__name__} is not registered"
    if isinstance(layer, nn.Embedding) and (layer.sparse or layer.scale_grad_by_freq):
        return "sparse" if layer.sparse else "scaled by frequency"
    return "tiny" if weight.numel() <= _TINY_VALUES and not even_if_tiny else None


def survey(module: nn.Module, even_if_tiny: bool) -> dict[int, Finding]:
    """Makes the layers offer their factors. Returns what was found of each parameter, by its identity."""
    findings: dict[int, Finding] = {}
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if obstacle := _obstacle(layer, name, weight, even_if_tiny):
                findings.setdefault(id(weight), Finding(FactorKind.none, obstacle))
                continue
            capture(layer)
            compiled.watch()
            kind = _kind_of(layer)
            if id(weight) in findings and findings[id(weight)].kind not in (FactorKind.none, kind):
                kind = FactorKind.tied
            has_hook = engine.tensor_hooks(weight)
            findings[id(weight)] = Finding(kind, "it has a hook" if has_hook else "not used by its layer alone")
    return findings
