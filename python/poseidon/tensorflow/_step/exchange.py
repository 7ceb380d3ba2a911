"""The steps of one optimizer on one list of variables, in NumPy's terms.

Gradients leave during backward. At its end the workers meet, and then make a plan if they need one. What had no place
in the plan goes in a second round, which an ordinary loop needs only in its first step.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np

from poseidon._arrays import Array, as_bytes
from poseidon._communicator import Communicator
from poseidon._drift import DriftCheck
from poseidon._fingerprints import check_alike, differing
from poseidon._gather import gather
from poseidon._native import Error
from poseidon.tensorflow._base import meeting, writes
from poseidon.tensorflow._base.variables import Named, Run, Variable, form_of, numbered, plain
from poseidon.tensorflow._gradients.slot import Slot
from poseidon.tensorflow._weights import first_call
from poseidon.tensorflow._weights.broadcast import broadcast, fingerprints_of

_numbers = itertools.count()
_UNEVEN = "If the workers' data is uneven, use `model.fit`, or give all the same number of steps"


class Rows(NamedTuple):
    """As in `tf.IndexedSlices`."""

    values: Array
    indices: Array


class Common(NamedTuple):
    """A part of a gradient that need not travel if every worker has it by the same recipe."""

    recipe: int
    values: Array


class Word(TypedDict):
    """What a worker tells the others at the end of backward."""

    number: int | None
    variables: list[list[str]] | None  # In the first step: each one's name, and what must be alike.
    raised: bool
    samples: int
    unplanned: list[int]
    rows_have_changed: bool
    row_counts: list[tuple[int, int]]  # For each sparse gradient, its variable's index and its rows.
    recipes: list[tuple[int, int]]  # For each common part, its variable's index and its recipe.
    checks_weights: bool
    rate: float | None  # The learning rate, where all must have the same.


class Exchange:
    last_trainer: ClassVar[int | None] = None
    """Set while some workers lag, because they have missed steps: a worker that took the last of those steps."""

    def __init__(
        self,
        comm: Communicator,
        trained: Sequence[tuple[int, Variable]],
        statistics: Sequence[Variable],
        others: Callable[[], Named],
        rate: Callable[[], Variable | None],
    ) -> None:
        """`trained` has each variable's number in its optimizer. `others` must start equal too, and do not travel."""
        self.comm = comm
        self.trained = [variable for _, variable in trained]
        self.statistics = statistics
        self.slots = [Slot(variable) for variable in (*self.trained, *statistics)]
        self.is_in_session = False
        """A Session's variables can be read only between runs."""
        self.has_equal_start = False
        self._forms = [f"variable {k} of its optimizer, {form_of(each)}" for k, each in trained]
        self._forms += [f"a statistic, {form_of(each)}" for each in statistics]
        self._others = others
        self._rate = rate
        self._names: list[str] = []
        self._number: int | None = None
        self._planned: list[Slot] = []
        self._samples = 0
        self._drift = DriftCheck()

    def starting_state(self) -> dict[str, Variable]:
        return numbered("variable", self.trained) | dict(self._others())

    def begin(self, samples: int) -> None:
        self.comm.settled()
        self.comm.unfinished.append(self._give_up)
        self._set_samples(samples)

    def finish(self, rows: Mapping[int, Rows], common: Mapping[int, Common]) -> list[Array | Rows | None]:
        """Returns each slot's mean. It is sparse if every gradient was."""
        words = self._meet(rows, common, raised=False)
        results = self._complete(words, rows, common)
        if raised := [worker for worker, word in words.items() if word["raised"]]:
            raise Error(f"the step raised on {self.comm.native.worker_name(raised[0])}, so this one has no result")
        return results

    def shadow(self, words: Mapping[int, Word]) -> None:
        """Takes part in the others' step, without data."""
        self._set_samples(0)
        self._send()
        self._complete(words, {}, {})

    def _give_up(self) -> None:
        self._complete(self._meet({}, {}, raised=True), {}, {})

    def _named(self) -> Named:
        return dict(zip(self._names or map(str, itertools.count()), self.trained, strict=False))

    def note_update(self, run: Run = None) -> bool:
        """Right after the optimizer has applied the means."""
        untouched = {name: each for name, each in self._named().items() if not writes.was_written(plain(each))}
        self._drift.note_update(lambda: fingerprints_of(untouched, run))
        return True

    def check_drift(self, run: Run = None) -> None:
        """A collective, once a step."""
        named = self._named()
        self._drift.run(
            self.comm,
            lambda: fingerprints_of(named, run),
            lambda names, call: broadcast(call, {name: named[name] for name in names}, run=run),
        )

    def _set_samples(self, samples: int) -> None:
        self._samples = samples
        for slot in self._planned[:1]:
            assert slot.route is not None
            slot.route[0].set_samples(samples)

    def _send(self) -> None:
        for slot in self._planned:
            slot.send()

    def _receive(self) -> None:
        for slot in self._planned:
            slot.receive()

    def _meet(self, rows: Mapping[int, Rows], common: Mapping[int, Common], raised: bool) -> dict[int, Word]:
        self.comm.unfinished.remove(self._give_up)
        described = [[slot.name, form] for slot, form in zip(self.slots, self._forms, strict=True)]
        rate = self._rate()
        mine: Word = {
            "number": self._number,
            "variables": described if self._number is None else None,
            "raised": raised,
            "samples": self._samples,
            "unplanned": [index for index, slot in enumerate(self.slots) if slot.has_unsent],
            "rows_have_changed": any(slot.history.has_changed for slot in self._planned),
            "row_counts": [(index, len(each.indices)) for index, each in rows.items()],
            "recipes": [(index, each.recipe) for index, each in common.items()],
            "checks_weights": not self.has_equal_start,
            "rate": None if rate is None else float(rate.numpy()),
        }
        with self.comm.all_or_nothing(_UNEVEN):
            self._send()
            words: dict[int, Word] = meeting.meet(meeting.Stage.gradients, mine)
            if len({word["number"] for word in words.values()}) > 1:
                raise Error("the workers are at different optimizers, or apply one to different variables")
            if self._number is None:
                self._enrol([word["variables"] or [] for word in words.values()])
        if rate is not None and (first := next(iter(words.values()))["rate"]) not in (None, mine["rate"]):
            rate.assign(first)
        return words

    def _enrol(self, everyones: Sequence[list[list[str]]]) -> None:
        check_alike(self.comm, [[form for _, form in theirs] for theirs in everyones])
        names = [name for name, _ in everyones[0]]
        self._names = [name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names)]
        self._number = next(_numbers)
        meeting.exchanges[self._number] = self

    def _complete(
        self, words: Mapping[int, Word], rows: Mapping[int, Rows], common: Mapping[int, Common]
    ) -> list[Array | Rows | None]:
        is_whole = len(words) == self.comm.size
        Exchange.last_trainer = Exchange.last_trainer if is_whole else next(iter(words))
        unlike = self._unlike_as_rows(words, common)
        has_raised = any(word["raised"] for word in words.values())
        try:
            if not has_raised and any(word["checks_weights"] for word in words.values()):
                self._check_start()
            with self.comm.all_or_nothing(_UNEVEN):
                if has_raised:
                    self._receive()
                    return []
                samples = [words[k]["samples"] if k in words else 0 for k in range(self.comm.size)]
                sparse = self._gather(words, {**rows, **unlike}, samples)  # Meanwhile the first round travels too.
                self._receive()
                self._plan_and_send_rest(words, samples[self.comm.rank])
                if is_whole and not self.is_in_session:
                    self.check_drift()
            for index in common.keys() - unlike.keys():
                if (mean := self.slots[index].mean) is not None:
                    mean += common[index].values
            return [_sum_of(slot, sparse.get(index)) for index, slot in enumerate(self.slots)]
        finally:
            for slot in self.slots:
                slot.forget()

    def _unlike_as_rows(self, words: Mapping[int, Word], common: Mapping[int, Common]) -> dict[int, Rows]:
        """Common parts must travel after all if their recipes differ, or if weights may. Adds them to the words."""
        recipes = [dict(word["recipes"]) for word in words.values()]
        is_first = any(word["checks_weights"] for word in words.values())
        unlike = {k for own in recipes for k in own if is_first or any(each.get(k) != own[k] for each in recipes)}
        for word, theirs in zip(words.values(), recipes, strict=True):
            word["row_counts"] += [(index, self.slots[index].shape[0]) for index in unlike & theirs.keys()]
        return {k: Rows(common[k].values, np.arange(len(common[k].values))) for k in unlike & common.keys()}

    def _check_start(self) -> None:
        """The first gradients are there already, and nothing has been sent. They must all be of the same weights."""
        unseen = {name: each for name, each in self._named().items() if not first_call.has_made_equal(each)}
        share = functools.partial(self.comm.allgather, "the first step")
        everyones = share(fingerprints_of(first_call.without_passing_changes(unseen, share)))
        for name in differing(everyones)[:1]:
            worker = next(k for k, theirs in enumerate(everyones) if theirs[name] != everyones[0][name])
            raise Error(
                f"'{name}' differs between the chief and {self.comm.native.worker_name(worker)}, and their first "
                "gradients have been computed, so none is applied. Give the variables equal values before the first "
                "step, by one seed or by `v.assign(session.broadcast(v))`, or put the step in a tf.function"
            )
        self.has_equal_start = True
        statistics = set(map(id, self.statistics))
        broadcast("the start", {k: each for k, each in self._others().items() if id(each) not in statistics})

    def _plan_and_send_rest(self, words: Mapping[int, Word], samples: int) -> None:
        unplanned = {index for word in words.values() for index in word["unplanned"]}
        if unplanned or any(word["rows_have_changed"] for word in words.values()):
            members = [index for index, slot in enumerate(self.slots) if slot.route or index in unplanned]
            model = self.comm.native.add_model([self.slots[k].describe(self._names[k]) for k in members], None)
            self._planned = [self.slots[index] for index in members]
            for place, slot in enumerate(self._planned):
                slot.route = (model, place)
        if unplanned:
            self._set_samples(samples)
            self._send()
            self._receive()

    def _gather(self, words: Mapping[int, Word], rows: Mapping[int, Rows], samples: Sequence[int]) -> dict[int, Rows]:
        """The rows of the combined batch, repeated ones too: Keras's optimizers square and clip each one by itself."""
        counts = [dict(words[k]["row_counts"]) if k in words else {} for k in range(len(samples))]
        results = {}
        for index in sorted({index for theirs in counts for index in theirs}):
            slot, rank = self.slots[index], self.comm.rank
            sizes = [theirs.get(index, 0) if count else 0 for theirs, count in zip(counts, samples, strict=True)]
            values, indices = Rows(np.empty((0, *slot.shape[1:]), slot.dtype), np.empty(0, np.int64))
            if sizes[rank]:
                values = (rows[index].values * (samples[rank] / sum(samples))).astype(slot.dtype, copy=False)
                indices = rows[index].indices.astype(np.int64, copy=False)
            row_bytes = int(np.prod(slot.shape[1:])) * slot.dtype.itemsize
            all_values = gather(self.comm, as_bytes(values), [size * row_bytes for size in sizes]).view(slot.dtype)
            all_indices = gather(self.comm, as_bytes(indices), [size * 8 for size in sizes]).view(np.int64)
            results[index] = Rows(all_values.reshape(sum(sizes), *slot.shape[1:]), all_indices)
        return results


def _sum_of(slot: Slot, sparse: Rows | None) -> Array | Rows | None:
    if slot.mean is not None and sparse is not None:
        np.add.at(slot.mean, sparse.indices, sparse.values)
    return sparse if slot.mean is None else slot.mean
