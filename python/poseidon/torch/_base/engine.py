"""PyTorch's private calls on autograd and tracing. What can be done without is tried once, on a tiny graph."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch._dynamo.compiled_autograd
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.utils._device import DeviceContext
from torch.utils.hooks import RemovableHandle

from poseidon._native import Error

if torch.__version__ < "2.5":
    raise ImportError(f"Poseidon needs PyTorch 2.5 or later, and this is {torch.__version__}: `pip install -U torch`")

Function = TypeVar("Function", bound=Callable[..., Any])

_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)  # TorchScript is on its way out.


def uncompiled(function: Function) -> Function:
    """For all that autograd or a script calls. Within a compiled function, Dynamo would compile it too."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def uncompiled_frame(function: Function) -> Function:
    """As `uncompiled` at no cost, but Dynamo still compiles what the function calls."""
    skip_code(function.__code__)
    return function


def uncompiled_hook(hook: Function) -> Function:
    """As `uncompiled` at a fifth of its cost, for what only autograd calls, and for every parameter."""

    @uncompiled_frame
    def run(*args: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return hook(*args)
        finally:
            set_eval_frame(compiler)

    return cast(Function, run)


def accumulator_of(parameter: torch.Tensor) -> Node:
    """The node that adds to `.grad`. While it is held, every graph uses the same one, also after an unfreezing."""
    was_trained = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(was_trained)
    return node


class _Edges(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> list[Node]:
        return [node for node, _ in ctx.next_functions]

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> None:
        """Autograd asks for this if a parameter has a tangent."""


def accumulators_of(parameters: Iterable[torch.Tensor]) -> dict[int, Node]:
    """Those of the parameters that are not frozen, by identity. It is far quicker than `accumulator_of` for each."""
    trained = [each for each in parameters if each.requires_grad]
    with outside_torch_func(), torch.inference_mode(False), torch.enable_grad():
        return dict(zip(map(id, trained), _Edges.apply(*trained) if trained else (), strict=True))


def will_accumulate(node: Node) -> bool | None:
    """In backward: whether the gradient goes to `.grad`. None means that `autograd.grad` returns it."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None


backward_id = torch._C._current_graph_task_id
"""Each backward has another, a reentrant checkpoint's own too. Outside backward, it is -1."""


def is_in_backward() -> bool:
    return backward_id() >= 0


def is_recording() -> bool:
    """Whether the operators are noted for a graph, by the JIT's tracer, `make_fx` or `torch.export`."""
    if _is_tracing():
        return True
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(keys.FAKE), torch._C._get_dispatch_mode(keys.PROXY))
    return modes != (None, None) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY) is not None  # type: ignore[no-untyped-call]


def is_in_torch_func() -> bool:
    """Or in forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_transforming() -> bool:
    return is_in_torch_func() or is_recording()


def is_plain_forward() -> bool:
    """Whether the buffers are the module's own, and this is no checkpoint's second run."""
    return not (torch._C._are_functorch_transforms_active() or is_recording() or is_in_backward())


@contextlib.contextmanager
def outside_torch_func() -> Iterator[None]:
    with contextlib.ExitStack() as levels:
        while torch._C._are_functorch_transforms_active():
            levels.enter_context(temporarily_pop_interpreter_stack())
        yield


def is_real_leaf(tensor: torch.Tensor) -> bool:
    """Not one that `torch.func` has put in a parameter's place."""
    return tensor.is_leaf and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_function_mode(harmless: type) -> bool:
    """Whether a `TorchFunctionMode` may change what a function computes. That of the default device does not."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return not all(isinstance(each, DeviceContext | harmless) for each in modes)


def transposed_leaf(matrix: object) -> torch.Tensor | None:
    """The weight, if `matrix` is `weight.T` and nobody has asked for its own gradient."""
    if not isinstance(matrix, torch.Tensor) or (base := matrix._base) is None or (node := matrix.grad_fn) is None:
        return None
    is_transpose = node.name() in ("TBackward0", "PermuteBackward0", "TransposeBackward0") and matrix.dim() == 2
    if not is_transpose or getattr(node.next_functions[0][0], "variable", None) is not base:
        return None
    is_watched = matrix.retains_grad or matrix._backward_hooks
    return base if matrix.stride() == base.stride()[::-1] != base.stride() and not is_watched else None


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def count_writes(tensor: torch.Tensor) -> int:
    """Those in place, but for the ones through `.data`."""
    return tensor._version


def tensor_hooks(parameter: torch.Tensor) -> object:
    return parameter._backward_hooks


def accumulation_hooks(parameter: torch.Tensor) -> dict[int, Callable[[torch.Tensor], None]]:
    """The dictionary that autograd itself reads."""
    return getattr(parameter, "_post_accumulate_grad_hooks", None) or {}


def hooks_beside(handle: RemovableHandle) -> dict[int, Callable[..., Any]]:
    """The dictionary that autograd itself reads, with all of a node's hooks of that one's kind."""
    return handle.hooks_dict_ref() or {}


def in_backward_optimizers(parameter: torch.Tensor) -> Sequence[Optimizer]:
    return getattr(parameter, "_in_backward_optimizers", ())


class _End:
    def __init__(self, action: Callable[[], None], looks_outwards: bool, comes_last: bool = False) -> None:
        self._action = action
        self._lets_others_pass = comes_last
        self._looks_outwards = looks_outwards
        self._outer_hook: RemovableHandle | None = None

    def queue(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self)

    @uncompiled
    def __call__(self) -> None:
        # A reentrant checkpoint runs a backward of its own, inside one node of the user's.
        outer = torch._C._current_autograd_node() if self._looks_outwards else None
        if outer is not None:
            self._outer_hook = outer.register_hook(self._go_on)
        elif self._lets_others_pass:
            self._lets_others_pass = False
            self.queue()
        else:
            self._action()

    @uncompiled
    def _go_on(self, *_: object) -> None:
        self._unhook()
        self.queue()

    def _unhook(self) -> None:
        if self._outer_hook is not None:
            self._outer_hook.remove()
        self._outer_hook = None

    def may_come(self) -> bool:
        """If the outer node has raised, its hook keeps this alive for as long as the user keeps the graph."""
        if self._outer_hook is None or torch._C._current_autograd_node() is not None:
            return True
        self._unhook()
        return False


def at_end_of_backward(action: Callable[[], None], comes_last: bool) -> Callable[[], bool]:
    """Returns a way to ask whether the backward still runs. If it raises, `action` is never called.

    With `comes_last`, the action follows those that others queue later in this backward.
    """
    if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        raise Error(
            "compiled autograd does not say when backward ends, so the gradients cannot be averaged. Turn off "
            "`torch._dynamo.config.compiled_autograd`; `torch.compile` compiles the model's backward without it"
        )
    end = _End(action, can_look_outwards(), comes_last)
    end.queue()
    reference = weakref.ref(end)  # The engine drops it with the backward.

    def seems_to_run() -> bool:
        return (alive := reference()) is not None and alive.may_come()

    def runs() -> bool:
        # A GPU's thread may still hold the backward for a moment after it has raised on the caller's.
        for _ in range(0 if is_in_backward() else 1000):
            if not seems_to_run():
                return False
            time.sleep(0.001)
        return seems_to_run()

    return runs


def _run_in_backward(action: Callable[[], object], leaf: torch.Tensor) -> torch.Tensor:
    result = leaf * 1
    result.register_hook(lambda _: action() and None)  # type: ignore[no-untyped-call]
    return result


def _holds(probe: Callable[[], bool]) -> bool:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return probe()
    except (AttributeError, TypeError):
        return False


def _leaf() -> torch.Tensor:
    return torch.zeros((), device="cpu", requires_grad=True)


@functools.cache
def can_look_outwards() -> bool:
    """If not, each inner backward ends with an exchange of its own, which is slower but as exact."""
    order: list[str] = []

    class Outer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
            with torch.enable_grad():
                torch.autograd.backward(_run_in_backward(_End(lambda: order.append("end"), True).queue, _leaf()))
            order.append("outer")
            return dy

    def probe() -> bool:
        torch.autograd.backward(Outer.apply(_leaf()))
        return order == ["outer", "end"]

    return _holds(probe)


def _can_capture() -> bool:
    answers: list[bool | None] = []
    weight, other = _leaf(), _leaf()
    node = accumulator_of(weight)

    def loss() -> torch.Tensor:
        return _run_in_backward(lambda: answers.append(will_accumulate(node)), weight * other)

    torch.autograd.backward(loss())
    torch.autograd.grad(loss(), other)
    torch.autograd.grad(loss(), weight)
    _ = is_transforming(), has_dispatch_mode(), tensor_hooks(weight)  # They raise if their calls are gone.
    return answers == [True, False, None]


@functools.cache
def check(warn: Callable[[str], None]) -> bool:
    """Returns whether factors can be captured."""
    if not hasattr(torch.autograd.Variable._execution_engine, "queue_callback"):
        raise Error(f"PyTorch {torch.__version__} does not say when backward ends; use another version")
    can_look_outwards()
    if _holds(_can_capture):
        return True
    warn(f"PyTorch {torch.__version__} lacks a private call that factors need, so every gradient goes dense")
    return False
