"""The variables that one optimizer trains, as the runtime's step needs them."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from poseidon import _replica
from poseidon._arrays import Array
from poseidon._fingerprints import Fingerprints, differing
from poseidon._native import Error
from poseidon._start import communicator
from poseidon.tensorflow._base import writes
from poseidon.tensorflow._base.context import now, samples
from poseidon.tensorflow._base.meeting import UNEVEN, Stage, answer, meet
from poseidon.tensorflow._base.models import inner_of, variables_of
from poseidon.tensorflow._base.patching import replaced
from poseidon.tensorflow._base.variables import Named, Run, Variable, form_of, name_of, numbered, plain
from poseidon.tensorflow._gradients.slot import Rows, Slot
from poseidon.tensorflow._weights import first_call
from poseidon.tensorflow._weights.broadcast import broadcast, fingerprints_of, try_broadcast


class Replica(_replica.Replica):
    def __init__(
        self,
        optimizer: Any,
        trained: Sequence[tuple[int, Variable]],
        statistics: Sequence[Variable],
        untrained: Named,
        is_in_session: bool,
    ) -> None:
        """`trained` has each variable's number in its optimizer. The `statistics` are averaged as gradients are."""
        super().__init__(communicator())
        self.trained, self.statistics = [variable for _, variable in trained], statistics
        self.slots = [Slot(variable, self) for variable in (*self.trained, *statistics)]
        for slot in self.slots[len(self.trained) :]:
            slot.stays_exact = True  # A code could make a variance negative.
        self.is_in_session = is_in_session
        """If so, the variables can be read only between the Session's runs, through `run`."""
        self.run: Run = None
        self._optimizer, self._untrained = optimizer, untrained
        self._forms = [f"variable {k} of its optimizer, {form_of(each)}" for k, each in trained]
        self._forms += [f"a statistic, {form_of(each)}" for each in statistics]
        self._weights: dict[str, Variable] = {}  # The trained variables, by their names in the plan.
        self._has_equal_start = is_in_session
        self._samples = 0
        self._recipes: Mapping[int, int] | None = None  # By the slots' keys, during this worker's own roll call.

    # The start

    def _other_variables(self) -> dict[str, Variable]:
        return {**self._untrained, **numbered("state", variables_of(self._optimizer))}

    def start_from_chief(self) -> None:
        """In a trace, where the first forward is still to come."""
        if not self._has_equal_start:
            self._has_equal_start = try_broadcast(numbered("variable", self.trained) | self._other_variables())

    def _declare(self) -> None:
        """A collective. The plan has the chief's names, since Keras numbers its names by the models made."""
        everyones = meet(Stage.first_step, [name_of(each) for each in (*self.trained, *self.statistics)])
        with self.comm.all_or_nothing(UNEVEN):
            for absent in set(range(self.comm.size)) - everyones.keys():
                raise Error(
                    f"this worker takes an optimizer's first step, but {self.comm.native.worker_name(absent)} has not "
                    "had a single batch, is at another optimizer, or applies this one to other variables"
                )
        self.comm.require_same_parameters(self._forms)
        names = [name if everyones[0].count(name) == 1 else f"{name} ({k})" for k, name in enumerate(everyones[0])]
        self._weights = dict(zip(names, self.trained, strict=False))
        self.set_slots(dict(zip(names, self.slots, strict=True)))
        self.enrol()

    def _check_start(self) -> None:
        """A collective. The first gradients have been computed, and must all be of the same weights."""
        unseen = {name: each for name, each in self._weights.items() if not first_call.has_made_equal(each)}
        everyones = self.comm.allgather("the first step", fingerprints_of(first_call.without_passing_changes(unseen)))
        for name in differing(everyones):
            worker = next(k for k, theirs in enumerate(everyones) if theirs[name] != everyones[0][name])
            raise Error(
                f"'{name}' differs between the chief and {self.comm.native.worker_name(worker)}, and their first "
                "gradients have been computed, so none is applied. Give the variables equal values before the first "
                "step, by one seed or by `v.assign(session.broadcast(v))`, or put the step in a tf.function"
            )
        self._has_equal_start = True
        averaged = set(map(id, self.statistics))
        broadcast("the start", {k: each for k, each in self._other_variables().items() if id(each) not in averaged})

    # A step

    def begin(self) -> None:
        """Before the slots get their gradients."""
        self.comm.settled()
        if self.number is None:
            self._declare()
        self.comm.unfinished.append(self._give_up)
        self._samples = samples()
        self.set_samples(self._samples)

    def finish(self, recipes: Mapping[int, int]) -> list[Array | Rows | None]:
        """Takes the recipe of each common part, by its slot's key. Returns each slot's mean."""
        if not self._has_equal_start:  # Equal recipes need not give equal parts then.
            recipes = dict.fromkeys(recipes, self.comm.rank)
        # In `fit`, a callback may set the rate for each batch on the chief alone.
        rate = getattr(inner_of(self._optimizer), "_learning_rate", None)
        own_rate = float(plain(rate).numpy()) if now.batch and isinstance(rate, keras.Variable) else None
        roll = self._end_backward(recipes, (own_rate, self._has_equal_start))
        means = [slot.take_mean() for slot in self.slots]
        if roll.refusal:
            raise Error(roll.refusal)
        rates, have_equal_start = zip(*roll.notes_at(Stage.gradients).values(), strict=True)
        if own_rate is not None and rates[0] not in (None, own_rate):
            plain(rate).assign(rates[0])
        if len(rates) == self.comm.size and not all(have_equal_start):
            self._check_start()
        return means

    def _give_up(self) -> None:
        self._end_backward({}, None, has_raised=True)

    def _end_backward(self, recipes: Mapping[int, int], message: object, has_raised: bool = False) -> _replica.RollCall:
        self.comm.unfinished.remove(self._give_up)
        with replaced(self, "_recipes", recipes):
            return answer(
                Stage.gradients,
                message,
                reached=[self],
                samples=self._samples,
                has_raised=has_raised,
                allows_updates=bool(now.batch and now.updates and now.updates.could_begin),
            )

    def summarise(self, takes_part: bool) -> _replica.Summary:
        for slot in self.slots:
            slot.forget_mean()
        note = "" if self._recipes is None else "applies"
        return _replica.Summary(dict(self._recipes or {}), not self.is_in_session, 0, note, None)

    def check(self, notes: Sequence[str], trainers: Sequence[int]) -> str | None:
        if all(notes[worker] for worker in trainers):
            return None
        return "the workers are at different optimizers, or apply one to different variables"

    # The replica check

    def note_update(self) -> bool:
        """Right after the optimizer has applied the means."""
        if self.checks_next:
            self.written_since_update()  # This forgets the earlier writes.
            self.note_weights(self.fingerprints())
        return True

    def written_since_update(self) -> set[str]:
        return {name for name, each in self._weights.items() if writes.was_written(plain(each))}

    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self._weights, self.run)

    def copy_from_chief(self, names: Sequence[str]) -> None:
        broadcast("the repair of the weights", {name: self._weights[name] for name in names}, run=self.run)
