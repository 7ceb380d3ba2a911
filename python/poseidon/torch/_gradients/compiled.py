"""Takes the sufficient factors out of `torch.compile`'s graphs.

A graph is rewritten after Dynamo has captured it, and before the backend gets it, so it has no more breaks or guards
than before. Each use of a weight that has factors takes the weight detached, and is followed by a step that does
nothing in forward. In backward, that step calls the operator `poseidon::offer_factors`, which the backend treats as
opaque.

The graph gets one more input, its *tap*, which is made from those weights outside the graph. The operator's result is
the tap's gradient, so no pass drops the operator, and autograd comes to the weights after it. Wherever a slot does not
take the factors, the tap gives autograd their product, as for `autograd.grad` or a hook.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses import FakeTensor

from poseidon._native import Error
from poseidon.torch._base import engine
from poseidon.torch._gradients.capture import needs_product, slot_for
from poseidon.torch._gradients.uses import Form, Use, factors_of, product_of, rows, use_in

_TRANSPOSES = Tensor.t, torch.t, torch.ops.aten.numpy_T, torch.ops.aten.mT


class _Site(NamedTuple):
    """One use of a weight in a graph."""

    place: int
    """The weight's, among the graph's inputs."""
    form: Form
    padding: int | None


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sites: Sequence[_Site], *weights: Tensor) -> Tensor:
        """Takes each site's weight."""
        ctx.sites, ctx.weights, ctx.products = sites, weights, {}
        return torch.zeros(1, dtype=torch.float32, device="cpu")

    @staticmethod
    @engine.uncompiled
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        products, ctx.products = ctx.products.get(engine.backward_id(), {}), {}
        return None, *map(products.get, range(len(ctx.sites)))


def _running_tap() -> Any:
    """A saved tensor could not lead to it: a checkpoint's second run makes a tap that backward never comes to."""
    node = engine.running_node()
    for each, _ in node.next_functions if node is not None else ():
        if hasattr(each, "sites"):
            return each
    raise Error("a compiled backward has run outside autograd, so Poseidon cannot tell whose gradients it has")


@torch.library.custom_op("poseidon::offer_factors", mutates_args=())
def _offer_factors(x: Tensor, dy: Tensor, site: int) -> Tensor:
    tap = _running_tap()
    if engine.will_accumulate(tap):
        weight, (_, form, padding) = tap.weights[site], tap.sites[site]
        x, dy = factors_of(form, x, dy, padding, len(weight))
        slot = slot_for(weight, form)  # A graph also serves other models of its class, which may not be wrapped.
        if slot is None or needs_product(slot, tap.next_functions[site][0], x, dy):
            tap.products.setdefault(engine.backward_id(), {})[site] = product_of(x, dy, len(weight))
    return torch.zeros(1, dtype=torch.float32, device="cpu")


_offer_factors.register_fake(lambda x, dy, site: x.new_empty(1, dtype=torch.float32, device="cpu"))


class _Observe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, tap: Tensor, site: int) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(x)
        return y.clone()  # The script may change it in place. Inductor drops the copy.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return dy, None, _offer_factors(ctx.saved_tensors[0], rows(dy).contiguous(), ctx.site), None


def _observed(y: Tensor, x: Tensor, tap: Tensor, site: int) -> Tensor:
    factor = rows(x.detach()).to(y.dtype) if x.is_floating_point() else x
    return _Observe.apply(y, factor, tap, site)  # type: ignore[no-any-return]


def _function_of(node: fx.Node) -> object:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def _transposed(node: Any) -> Any:
    """The node of which this one is the transpose, or None."""
    function = _function_of(node) if isinstance(node, fx.Node) else None
    is_transpose = function in _TRANSPOSES or (function is getattr and node.args[1] in ("T", "mT"))
    return node.args[0] if is_transpose and node.args else None


def _is_plain(node: Any) -> bool:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def _differentiates_itself(graph: fx.Graph) -> bool:
    """As with `torch.func`, for which a detached weight would give another result."""
    names = (f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}" for node in graph.nodes)
    return any("functorch" in name or "dual" in name or name.startswith("torch.autograd.grad") for name in names)


class _Rewriter:
    """Of one graph, or of a checkpoint within it. `places` has the placeholders that are the outermost graph's."""

    def __init__(
        self, module: fx.GraphModule, places: Mapping[fx.Node, int], inputs: Sequence[Any], sites: list[_Site]
    ) -> None:
        self._module, self._graph, self._places, self._inputs, self._sites = module, module.graph, places, inputs, sites

    def rewrite(self) -> bool:
        """Returns whether the graph now takes the tap, as its last input."""
        count = len(self._sites)
        for node in [] if _differentiates_itself(self._graph) else list(self._graph.nodes):
            if use := use_in(_function_of(node), node.args, node.kwargs):
                self._observe(node, use)
            elif node.target is tag_activation_checkpoint:
                self._enter_checkpoint(node)
        if len(self._sites) > count:
            self._module.recompile()
        return len(self._sites) > count

    @functools.cached_property
    def _tap(self) -> fx.Node:
        last = self._graph.find_nodes(op="placeholder")[-1]
        with self._graph.inserting_after(last):
            tap = self._graph.placeholder("poseidon_tap")
        tap.meta["example_value"] = torch._guards.detect_fake_mode().from_tensor(_example_tap())  # type: ignore[union-attr]
        tap._dynamo_source = None
        return tap

    def _observe(self, node: fx.Node, use: Use) -> None:
        form, weight = use.form, use.weight
        if (base := _transposed(weight)) is not None and (flipped := form.of_transpose()):
            form, weight = flipped, base
        if not (_is_plain(use.x) and _is_plain(node) and node.meta["example_value"].requires_grad):
            return
        if weight not in self._places or use.weight in (use.x, use.bias):
            return
        if slot_for(self._inputs[self._places[weight]], form) is None:
            return
        with self._graph.inserting_before(node):
            detached = self._graph.call_function(torch.detach, (use.weight,))
        node.replace_input_with(use.weight, detached)
        arguments = node, use.x, self._tap, len(self._sites)
        with self._graph.inserting_after(node):
            observed = self._graph.call_function(_observed, arguments)
        node.replace_all_uses_with(observed, lambda user: user is not observed)
        detached.meta, observed.meta = node.meta | {"example_value": use.weight.meta["example_value"]}, dict(node.meta)
        self._sites.append(_Site(self._places[weight], form, use.padding))

    def _enter_checkpoint(self, node: fx.Node) -> None:
        body: Any = node.args[0]
        if len(self._graph.find_nodes(op="get_attr", target=body.target)) > 1 or len(body.users) > 1:
            return
        inner = getattr(self._module, body.target)
        given: Any = zip(inner.graph.find_nodes(op="placeholder"), node.args[1:], strict=False)
        places = {placeholder: self._places[outer] for placeholder, outer in given if outer in self._places}
        if _Rewriter(inner, places, self._inputs, self._sites).rewrite():
            node.args = (*node.args, self._tap)


def _rewrite(module: fx.GraphModule, inputs: Sequence[Any]) -> list[_Site]:
    """The module gets a copy of its graph, since Dynamo goes on using the original."""
    original, module.graph = module.graph, copy.deepcopy(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    for theirs, ours in zip(original.find_nodes(op="placeholder"), placeholders, strict=True):
        ours._dynamo_source = getattr(theirs, "_dynamo_source", None)
    sites: list[_Site] = []
    if not _Rewriter(module, {node: place for place, node in enumerate(placeholders)}, inputs, sites).rewrite():
        module.graph = original
    return sites


def _example_tap() -> Tensor:
    return torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)


def _runs_python_in_backward(backend: Any) -> bool:
    """Other backends may not know the operator, and a CUDA graph would not call it again."""
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP's splitter is round it.
    name = getattr(backend, "__name__", None)
    options = getattr(getattr(backend, "__wrapped__", backend), "config", {}) if name == "inductor" else {}
    replays = options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
    return name in ("inductor", "aot_eager") and not replays


def _with_factors(backend: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        if "_poseidon_sites" not in vars(module):  # Dynamo may come again, for another shape.
            vars(module)["_poseidon_sites"] = _rewrite(module, inputs)
        if not (sites := vars(module)["_poseidon_sites"]):
            return backend(module, inputs, **options)
        run = backend(module, [*inputs, _example_tap()], **options)
        return lambda *args: run(*args, _Tap.apply(sites, *(args[site.place] for site in sites)))

    compile_graph.__name__ = getattr(backend, "__name__", "ddp_optimizer")
    return compile_graph


@functools.cache
def watch() -> None:
    """From now on, graphs are rewritten."""
    pytorchs = getattr(OutputGraph, "call_user_compiler", None)
    if pytorchs is None or not engine.can_look_outwards():
        return

    def call_user_compiler(self: Any, *args: Any, **kwargs: Any) -> Any:
        backend = self.compiler_fn
        if torch.is_grad_enabled() and not engine.is_in_torch_func() and _runs_python_in_backward(backend):
            self.compiler_fn = _with_factors(backend)
        try:
            return pytorchs(self, *args, **kwargs)
        finally:
            self.compiler_fn = backend

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign]
