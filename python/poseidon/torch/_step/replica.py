"""One wrapped module on one worker: its parameters' slots, and its plan."""

import itertools
import weakref
from collections.abc import Callable, Collection
from numbers import Real
from typing import Any, TypedDict

from torch import Tensor, nn
from torch.optim import Optimizer

from poseidon._communicator import Communicator
from poseidon._drift import DriftCheck
from poseidon._fingerprints import Fingerprints
from poseidon._native import Error, FactorKind
from poseidon.torch._base import cuda, ddp, engine
from poseidon.torch._base.copies import fingerprints_of
from poseidon.torch._base.members import check_supported, parameters_of, weights_of
from poseidon.torch._base.parts import is_ordinary
from poseidon.torch._base.tensors import checksums, sample_of
from poseidon.torch._gradients.capture import capture
from poseidon.torch._gradients.slot import Slot, slot_of
from poseidon.torch._gradients.sparse import Extent, extent_of
from poseidon.torch._step.buffers import SharedBuffers
from poseidon.torch._step.lifetime import GraphHolds
from poseidon.torch._step.syncing import SyncRule

_serials = itertools.count()


class Report(TypedDict):
    """What a worker tells the others of a model at the end of backward. The keys within are parameters' names."""

    went_forward: bool | None  # None if backward did not reach the model.
    has_unsent: bool
    unplanned: list[str]
    rows_have_changed: bool
    bases: dict[str, int]
    sparse: dict[str, Extent]
    is_under_ddp: bool
    buffers: Fingerprints
    assumed_buffers: Fingerprints  # Those of a forward that was taken for an evaluation.
    starts_step: bool  # False while gradients accumulate for an optimizer.
    sample: int


def _rate_of(group: dict[str, Any]) -> float:
    """An optimizer of the user's may have none, a schedule, or one for each value."""
    rate = group.get("lr", 0)
    is_number = rate.numel() == 1 if isinstance(rate, Tensor) else isinstance(rate, Real)
    return float(rate) if is_number else 0


class Replica:
    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        on_backward: Callable[["Replica", bool], None],
        shares_buffers: bool,
    ):
        self.module = module
        self.buffers = SharedBuffers(module, comm, shares_buffers)
        self.rule = SyncRule()
        self.holds = GraphHolds()
        self.is_attached = True
        self.overlaps = True
        """Whether gradients leave during backward. Only the benchmarks' ablation turns it off."""
        self.went_forward = False
        self.number: int | None = None
        """The same on every worker."""
        self.serial = next(_serials)
        self.slots: dict[str, Slot] = {}
        self.drift = DriftCheck()
        self.was_updated = False
        """Since the last exchange."""
        self._writes_at_update: dict[str, int] = {}
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._comm = comm
        self._on_backward = on_backward
        self._is_in_backward = False
        self._trains_in_eval_mode = False
        self._assumed_buffers: Fingerprints = {}
        self._has_noted_ddp = False
        self._planned: list[Slot] = []
        self._displaced: set[Slot] = set()  # Until backward: `functional_call` puts the parameters back before that.
        self._expects_sparse: set[int] = set()
        cuda.common_index({name: each for name, each in self.parameters().items() if each.requires_grad})
        self.refresh(takes_over=True)

    @property
    def is_training(self) -> bool:
        return self.module.training

    @property
    def syncs(self) -> bool:
        return self.rule.backward_syncs

    @property
    def is_under_ddp(self) -> bool:
        return ddp.is_in_use() and any(slot.is_under_ddp for slot in self.slots.values())

    def enter_forward(self) -> bool:
        """For one that has gradients enabled. Returns whether it must ask the chief for the buffers."""
        with engine.outside_torch_func():
            self.refresh()
        self.went_forward = True
        ddp.notice_caller()
        if self.is_under_ddp:
            self._check_ddp()
        if engine.is_in_backward():
            return False
        # Scripts evaluate without `no_grad` too, so eval mode counts as evaluation until a backward shows otherwise.
        evaluates = not (self.module.training or self._trains_in_eval_mode)
        follows_sync = self.rule.note_forward(evaluates)
        if not engine.is_plain_forward():
            return False
        fingerprints = self.buffers.take_kept() if evaluates else {}
        self._assumed_buffers = fingerprints if follows_sync else {}
        return follows_sync and not evaluates

    def _check_ddp(self) -> None:
        if any(ddp.is_joining(each) for slot in self.slots.values() for each in ddp.wrappers_of(slot.parameter)):
            raise Error(ddp.CANNOT_JOIN)
        if not self._has_noted_ddp:
            self._has_noted_ddp = True
            self._comm.warn("DistributedDataParallel wraps this model too, so Poseidon cannot speed up its gradients")

    def enter_backward(self, syncs: bool) -> None:
        if self._displaced or not (self.went_forward or self._is_in_backward):
            self.refresh()
            while self._displaced:
                self._displaced.pop().detach()
        self._on_backward(self, syncs)
        self._is_in_backward = True

    def check_follows(self, updated: Collection[int]) -> None:
        """Takes the identities of parameters that have a gradient, though no backward has been seen to reach them."""
        for name, parameter in self.parameters().items() if self.rule.is_enabled else ():
            if id(parameter) in updated and not ((slot := slot_of(parameter)) and slot.is_current):
                raise Error(
                    f"'{name}' has been replaced or converted since the DataParallel model was last called, so its "
                    "gradient is this worker's own. Call the wrapper, and not its `.module`"
                )

    def detach(self) -> None:
        self.is_attached = False
        for slot in (*self.slots.values(), *self._displaced):
            slot.detach()

    def parameters(self) -> dict[str, Tensor]:
        return parameters_of(self.module)

    def weights(self) -> dict[str, Tensor]:
        return weights_of(self.module)

    def refresh(self, takes_over: bool = False) -> None:
        """Follows parameters that were added, replaced or converted. One that a newer wrapper has stays with that."""
        slots: dict[str, Slot] = {}
        kinds = None
        for name, parameter in self.parameters().items():
            slot = slot_of(parameter)
            if slot is not None and slot.owner is self and slot.is_current:
                slots[name] = slot
            elif slot is not None and slot.owner is not self and not takes_over:
                slot.share_with(self)
            elif engine.is_real_leaf(parameter) and (parameter.is_floating_point() or parameter.is_complex()):
                check_supported(name, parameter)
                if is_ordinary(parameter):
                    kinds = self._survey() if kinds is None else kinds
                    slots[name] = Slot(parameter, kinds.get(id(parameter), FactorKind.none), self)
        if slots != self.slots:
            self._displaced = (self._displaced | set(self.slots.values())) - set(slots.values())
            self.slots = slots

    def _survey(self) -> dict[int, FactorKind]:
        """Each weight's kind of factors. One that is tied between two kinds has none."""
        kinds: dict[int, FactorKind] = {}
        for name, layer in self.module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                if layer.max_norm is not None:
                    raise Error(
                        f"'{name}' has max_norm, which rescales other rows on each worker; "
                        "use `weight.data.renorm_(2, 0, max_norm)` after each step instead"
                    )
                self._expects_sparse.update(id(weight) for weight in layer.parameters() if layer.sparse)
            for weight, kind in capture(layer) if engine.check(self._comm.warn) else ():
                kinds[id(weight)] = kind if kinds.get(id(weight), kind) == kind else FactorKind.none
        return kinds

    def report(self, was_reached: bool, takes_part: bool) -> Report:
        slots = self.slots if takes_part else {}
        bases = {name: base for name, slot in slots.items() if (base := slot.unsent_base()) is not None}
        for slot in slots.values():
            slot.sparse = None if slot.sparse is None else slot.sparse.coalesce()
        return {
            "went_forward": self.went_forward if was_reached else None,
            "has_unsent": any(slot.has_unsent for slot in slots.values()),
            "unplanned": [name for name, slot in slots.items() if slot.route is None and self._needs_route(slot)],
            "rows_have_changed": any(slot.history.has_changed for slot in slots.values() if slot.route),
            "bases": dict(zip(bases, checksums(list(bases.values())), strict=True)),
            "sparse": {name: extent_of(slot.sparse) for name, slot in slots.items() if slot.sparse is not None},
            "is_under_ddp": self.is_under_ddp,
            "buffers": self.buffers.fingerprints(),
            "assumed_buffers": self._assumed_buffers,
            "starts_step": self.was_updated or not self._optimizers,
            "sample": self._sample(),
        }

    def _sample(self) -> int:
        """Learning rates that differ give notice of an update that will."""
        rates = {_rate_of(group) for optimizer in self._optimizers for group in optimizer.param_groups}
        return hash((sample_of([slot.parameter for slot in self.slots.values()], self.drift.step), *sorted(rates)))

    def note_update(self, optimizer: Optimizer, updated: Collection[Slot]) -> None:
        """`updated` are those that the optimizer has moved along a mean."""
        self.was_updated = True
        self._optimizers.add(optimizer)
        self.drift.note_update(lambda: self._note_weights(updated))

    def _note_weights(self, slots: Collection[Slot]) -> Fingerprints:
        weights = {name: slot.parameter for name, slot in self.slots.items() if slot in slots}
        self._writes_at_update |= {name: engine.count_writes(each) for name, each in weights.items()}
        return fingerprints_of(weights)

    def written_since_update(self) -> list[str]:
        """Their values cannot tell: an offset may be taken away after the update, and added again before the next."""
        noted = ((name, slot) for name, slot in self.slots.items() if name in self._writes_at_update)
        return [name for name, slot in noted if engine.count_writes(slot.parameter) != self._writes_at_update[name]]

    def _needs_route(self, slot: Slot) -> bool:
        is_dense = slot.parameter.requires_grad and id(slot.parameter) not in self._expects_sparse
        return slot.has_unsent or (is_dense and not slot.is_under_ddp)

    def plan(self, added: Collection[str]) -> None:
        """A collective, between rounds. A parameter stays in the plan when it is frozen, as it may soon thaw."""
        members = {name: slot for name, slot in self.slots.items() if slot.route is not None or name in added}
        gpu = cuda.common_index({name: slot.parameter for name, slot in members.items()})
        model = self._comm.native.add_model([slot.describe(name) for name, slot in members.items()], gpu)
        self._planned = list(members.values())
        for index, (slot, scheme) in enumerate(zip(self._planned, model.plan(), strict=True)):
            slot.follow(model, index, scheme)

    def set_weight(self, weight: int) -> None:
        for slot in self._planned[:1]:
            assert slot.route is not None
            slot.route[0].set_samples(weight)

    def send_rest(self, with_bases: Collection[Slot] | None = None) -> None:
        for slot in self._planned:
            slot.send(None if with_bases is None else slot in with_bases)

    def receive(self) -> None:
        for slot in self._planned:
            slot.receive()

    def forget_backward(self) -> None:
        self.rule.note_backward()
        self._is_in_backward = False
        for slot in (*self.slots.values(), *self._planned):
            slot.was_reached = True
            slot.forget_backward()
        self.holds.release()

    def end_step(self) -> None:
        self.forget_backward()
        self.went_forward, self._assumed_buffers = False, {}
        self._trains_in_eval_mode = not self.module.training
