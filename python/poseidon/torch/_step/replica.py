"""One wrapped module on one worker: its parameters' slots, its buffers, and what it says at the end of backward."""

import itertools
import json
import weakref
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from poseidon._communicator import Communicator
from poseidon._fingerprints import Fingerprints, differing
from poseidon._native import Error, FactorKind
from poseidon._replica import Summary
from poseidon.torch._base import cuda, ddp, engine
from poseidon.torch._base.copies import copy_from, fingerprints_of
from poseidon.torch._base.members import check_layers, check_supported, parameters_of, weights_of
from poseidon.torch._base.parts import is_ordinary
from poseidon.torch._base.tensors import checksums
from poseidon.torch._gradients.layers import Finding, survey
from poseidon.torch._gradients.slot import Owner, Slot, slot_of
from poseidon.torch._gradients.sums import DenseSums
from poseidon.torch._gradients.syncing import DdpRule, SyncRule
from poseidon.torch._step.buffers import SharedBuffers
from poseidon.torch._step.lifetime import GraphHolds
from poseidon.torch._step.sampler import Sampler

_serials = itertools.count()
_UNSURVEYED = Finding(FactorKind.none, "not in this version of PyTorch")


class _Note(TypedDict):
    """What only the other workers' PyTorch adapters need to know."""

    went_forward: bool | None  # None if backward did not reach the model.
    ignores_samples: bool
    assumed_buffers: Fingerprints  # Those of a forward that was taken for an evaluation.


def _rate_of(group: dict[str, Any]) -> float:
    """An optimizer of the user's may have none, a schedule, or one for each value. One on a GPU would cost a wait."""
    rate = group.get("lr", 0)
    is_number = rate.numel() == 1 and rate.is_cpu if isinstance(rate, Tensor) else isinstance(rate, Real)
    return float(rate) if is_number else 0


class Replica(Owner):
    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        on_forward: Callable[["Replica"], None],
        on_backward: Callable[["Replica", bool], None],
        shares_buffers: bool,
        rule: SyncRule | DdpRule,
    ):
        super().__init__(comm)
        self.module = module
        self.buffers = SharedBuffers(module, self.native_buffers, shares_buffers)
        self.rule = rule
        self.needs_all_factors = comm.native.forces_factors or comm.native.is_traced
        self.holds = GraphHolds()
        self.serial = next(_serials)
        self.slots: dict[str, Slot] = {}
        self._on_forward, self._on_backward = on_forward, on_backward
        self._displaced: set[Slot] = set()  # Until backward: `functional_call` puts the parameters back before that.
        self._expects_sparse: set[int] = set()
        self._trains_in_eval_mode = False
        self._has_noted_ddp = False
        self._planned_gpu: int | None = None

        # The running step.
        self._went_forward = False
        self._assumed_buffers: Fingerprints = {}
        self._backward_syncs: bool | None = None  # None until a backward reaches the model.
        self._trains = False
        self._delivered: dict[int, Sequence[Callable[[], object]]] = {}
        """By the slot's key, with the hooks that are due."""

        # The updates.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._was_updated = False
        self._sampler = Sampler()
        self._writes_at_update: dict[str, int] = {}

        cuda.common_index({name: each for name, each in self.parameters().items() if each.requires_grad})
        self.refresh(takes_over=True)

    @property
    def is_under_ddp(self) -> bool:
        return ddp.is_in_use() and any(
            id(slot.parameter) in ddp.wrappers and slot.is_under_ddp for slot in self.slots.values()
        )

    @property
    def evaluates(self) -> bool:
        """Scripts evaluate without `no_grad` too, so eval mode counts as that until a backward shows otherwise."""
        return not (self.module.training or self._trains_in_eval_mode)

    def keep_gradients(self) -> None:
        """Between two steps. It gives back the memory that gradients have travelled in."""
        if not self.keeps_gradients:
            self.keeps_gradients = True
            self.drop_plan()
            self.follow_plan({})
            for slot in self.slots.values():
                slot.sums = DenseSums(slot.parameter)

    def enter_forward(self) -> bool:
        """For one that has gradients enabled. Returns whether it must ask the chief for the buffers."""
        with engine.outside_torch_func():
            self.refresh()
        self._went_forward, self.syncing_backward = True, None
        ddp.notice_caller()
        if self.is_under_ddp:
            self._check_ddp()
        self._on_forward(self)
        if engine.is_in_backward() or isinstance(self.rule, DdpRule):
            return False
        evaluates = self.evaluates
        follows_sync = self.rule.note_forward(evaluates)
        if self.keeps_gradients or not engine.is_plain_forward():
            return False
        if evaluates:
            self.buffers.take_kept()
        self._assumed_buffers = self.buffers.fingerprints() if evaluates and follows_sync else {}
        return follows_sync and not evaluates

    def _check_ddp(self) -> None:
        if any(ddp.is_joining(each) for slot in self.slots.values() for each in ddp.wrappers_of(slot.parameter)):
            raise Error(ddp.CANNOT_JOIN)
        if not self._has_noted_ddp:
            self._has_noted_ddp = True
            self.comm.warn("DistributedDataParallel wraps this model too, so Poseidon cannot speed up its gradients")

    def enter_backward(self, syncs: bool) -> None:
        if self._displaced or not (self._went_forward or self._backward_syncs is not None):
            self.refresh()
            while self._displaced:
                self._displaced.pop().detach()
        self._on_backward(self, syncs)
        self._backward_syncs = syncs or bool(self._backward_syncs)
        self.last_backward = engine.backward_id()
        self.syncing_backward = self.last_backward if syncs and not self.keeps_gradients else None

    def check_follows(self, updated: Collection[int]) -> None:
        """Takes the identities of parameters that have a gradient, though no backward has been seen to reach them."""
        for name, parameter in (
            self.parameters().items() if isinstance(self.rule, SyncRule) and self.rule.is_enabled else ()
        ):
            slot = slot_of(parameter)
            if id(parameter) in updated and not (slot and slot.is_current(engine.accumulator_of(parameter))):
                raise Error(
                    f"'{name}' has been replaced or converted since the DataParallel model was last called, so its "
                    "gradient is this worker's own. Call the wrapper, and not its `.module`"
                )

    def detach(self) -> None:
        self.is_attached = False
        self.buffers.detach()
        for slot in (*self.slots.values(), *self._displaced):
            slot.detach()

    def parameters(self) -> dict[str, Tensor]:
        return parameters_of(self.module)

    def weights(self) -> dict[str, Tensor]:
        return weights_of(self.module)

    def refresh(self, takes_over: bool = False) -> None:
        """Follows parameters that were added, replaced or converted. One that a newer wrapper has stays with that."""
        if not self.is_attached:
            return
        slots: dict[str, Slot] = {}
        findings = None
        parameters = self.parameters()
        found = list(map(slot_of, parameters.values()))
        accumulators = engine.accumulators_of(itertools.compress(parameters.values(), found))
        for (name, parameter), slot in zip(parameters.items(), found, strict=True):
            if slot is not None and slot.owner is self and slot.is_current(accumulators.get(id(parameter))):
                slots[name] = slot
            elif slot is not None and slot.owner is not self and not takes_over:
                slot.share_with(self)
            elif engine.is_real_leaf(parameter) and (parameter.is_floating_point() or parameter.is_complex()):
                check_supported(name, parameter)
                if is_ordinary(parameter):
                    findings = self._survey() if findings is None else findings
                    slots[name] = Slot(parameter, *findings.get(id(parameter), _UNSURVEYED), self)
        if slots != self.slots:
            self._displaced = (self._displaced | set(self.slots.values())) - set(slots.values())
            self.slots = slots
            self.set_slots(slots)

    def _survey(self) -> dict[int, Finding]:
        check_layers(self.module)
        tables = (each for each in self.module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        self._expects_sparse.update(id(weight) for table in tables if table.sparse for weight in table.parameters())
        return survey(self.module, self.comm.native.forces_factors) if engine.check(self.comm.warn) else {}

    # The end of backward

    @torch.no_grad()
    def summarise(self, takes_part: bool) -> Summary:
        bases = {}
        for slot in self.slots.values() if takes_part else ():
            if (base := slot.send_rest(id(slot.parameter) not in self._expects_sparse)) is not None:
                bases[slot.key] = base
        self.buffers.prepare_to_keep()
        note = _Note(
            went_forward=self._went_forward if self._backward_syncs else None,
            ignores_samples=self.is_under_ddp and self.comm.samples.count is not None,
            assumed_buffers=self._assumed_buffers,
        )
        parameters = [slot.parameter for slot in self.slots.values()]
        # Learning rates that differ give notice of an update that will.
        rates = {_rate_of(group) for optimizer in self._optimizers for group in optimizer.param_groups}
        gpu = next((cuda.index_of(each) for each in parameters if each.requires_grad), self._planned_gpu)
        return Summary(
            common=dict(zip(bases, checksums(list(bases.values())), strict=True)),
            starts_step=self._was_updated or not self._optimizers,
            sample=hash((self._sampler.take(parameters, self.steps), *sorted(rates))),
            note=json.dumps(note),
            stream=cuda.stream_handle(gpu),
        )

    def check(self, notes: Sequence[str], trainers: Sequence[int]) -> str | None:
        self._trains = self.comm.rank in trainers
        read: list[_Note] = [json.loads(each) for each in notes]
        # A backward that one worker takes alone, through `.module`, must not pass for its part in the others' step.
        workers = {read[worker]["went_forward"]: self.comm.native.worker_name(worker) for worker in trainers}
        if True in workers and False in workers:
            return (
                f"{workers[True]} called the DataParallel model before this backward, but {workers[False]} did not. "
                "Put a backward that one worker takes alone under no_sync()"
            )
        if names := differing([read[worker]["assumed_buffers"] for worker in trainers]):
            return (
                f"this backward's forward was in eval mode, where nothing is sent, and the buffer '{names[0]}' "
                "differed between the workers. Call `model.train()`, and then `eval()` on the layers that need it"
            )
        if any(read[worker]["ignores_samples"] for worker in trainers):
            return "DistributedDataParallel wraps this model too, and ignores set_samples. Drop that wrapper"
        return None

    def gpu_of(self, keys: Sequence[int]) -> int | None:
        planned = set(keys)
        parameters = {name: slot.parameter for name, slot in self.slots.items() if slot.key in planned}
        self._planned_gpu = cuda.common_index(parameters)
        if self._planned_gpu is not None:
            cuda.make_room()
        return self._planned_gpu

    @torch.no_grad()
    def receive_whole(self, means: Sequence[tuple[int, Any]]) -> None:
        self.receive(means)
        for key, _ in means if self._trains else ():
            if key in self._declared:
                self._delivered[key] = cast(Slot, self._declared[key]).deliver()

    def deliver(self, trainers: Sequence[int]) -> list[Callable[[], object]]:
        """Once all means are there. Returns the user's hooks that are now due."""
        slots, early = self.slots.values() if self._trains else (), self._delivered
        hooks = [hook for slot in slots for hook in (early[slot.key] if slot.key in early else slot.deliver())]
        self.buffers.note_kept()
        self._was_updated &= len(trainers) < self.comm.size
        return hooks

    def drop_means(self) -> None:
        for slot in self.slots.values():
            slot.drop_mean()

    def forget_backward(self) -> None:
        self.rule.note_backward()
        self.backwards += 1
        self._delivered = {}
        self._backward_syncs = self.syncing_backward = None
        for slot in self.slots_by_key.values():
            cast(Slot, slot).pending = None
        self.holds.release()

    def end_step(self) -> None:
        self.forget_backward()
        self._went_forward, self._assumed_buffers = False, {}
        self._trains_in_eval_mode = not self.module.training

    # The replica check

    def note_update(self, optimizer: Optimizer, updated: Collection[Slot]) -> None:
        """`updated` are those that the optimizer has moved along a mean."""
        self._was_updated = True
        self._optimizers.add(optimizer)
        if self.checks_next and isinstance(self.rule, SyncRule):  # Where DDP would leave weights, they are not mended.
            weights = {name: slot.parameter for name, slot in self.slots.items() if slot in updated}
            self._writes_at_update |= {name: engine.count_writes(each) for name, each in weights.items()}
            self.note_weights(fingerprints_of(weights))

    def written_since_update(self) -> set[str]:
        """Their values cannot tell: an offset may be taken away after the update, and added again before the next."""
        noted = ((name, slot) for name, slot in self.slots.items() if name in self._writes_at_update)
        return {name for name, slot in noted if engine.count_writes(slot.parameter) != self._writes_at_update[name]}

    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.weights())

    def copy_from_chief(self, names: Sequence[str]) -> None:
        weights = self.weights()
        copy_from(self.comm, 0, [weights[name] for name in names])
