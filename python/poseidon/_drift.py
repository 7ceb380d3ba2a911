"""Notices replicas that have drifted apart, and gives them the chief's weights.

Between two updates a script may change its weights for a moment, on each worker in another way, as SAM and weight noise
do. So a weight is overwritten only if an update left it different, and it still is as that update left it on every
worker. Any other difference is the script's own, and is reported once.

All weights are compared in step 2, when most mistakes show, and every 100 steps after it. An adapter may also give a
small sample in every step, which brings the next check forward. After a check that finds a difference the samples rest,
and the checks come after 1, 2, 4 ... steps until one finds none.
"""

from collections.abc import Callable, Sequence

from poseidon._communicator import Communicator
from poseidon._fingerprints import Fingerprints, differing

_PERIOD_STEPS = 100


class DriftCheck:
    def __init__(self) -> None:
        self.step = 0
        self._next_step = 2
        self._retry_steps = 0
        """0 if the last check found no difference."""
        self._updated: Fingerprints = {}
        self._repairs = 0
        self._has_reported = False

    def note_update(self, fingerprints: Callable[[], Fingerprints]) -> None:
        """Right after an optimizer's update, with the weights that it has updated. It is no collective."""
        if self.step + 1 == self._next_step:
            self._updated |= fingerprints()

    def run(
        self,
        comm: Communicator,
        fingerprints: Callable[[], Fingerprints],
        make_equal: Callable[[Sequence[str], str], object],
        samples: Sequence[int] = (),
        written: Callable[[], list[str]] = list,
    ) -> None:
        """A collective, once a step. `make_equal` takes the names of the weights to copy, and a name for the call.

        `written` names those that the script is known to have written to since their update.
        """
        self.step += 1
        if self.step < self._next_step:
            if not self._retry_steps and len(set(samples)) > 1:
                self._next_step = self.step + 1
            return
        call = f"the check of the weights in step {self.step}"
        now, updated, touched = zip(*comm.allgather(call, (fingerprints(), self._updated, written())), strict=True)
        self._updated = {}
        unequal = differing(now)
        self._retry_steps = min(2 * self._retry_steps or 1, _PERIOD_STEPS) if unequal else 0
        self._next_step = self.step + (self._retry_steps or _PERIOD_STEPS)

        as_updated = (
            name for name in unequal if all(a[name] == b.get(name) for a, b in zip(now, updated, strict=True))
        )
        the_scripts = set().union(*touched)
        drifted = [name for name in as_updated if name not in the_scripts]
        were_equal = set(updated[0]).intersection(*updated) - set(differing(updated))
        if drifted:
            make_equal(drifted, call)
            self._repairs += 1
            if self._repairs.bit_count() == 1:  # Ever more rarely.
                comm.warn(
                    f"before step {self.step}, the replicas had diverged in {_where(comm, drifted, now)}, and now take "
                    "the chief's weights. See that every worker applies the same update, with the same learning rate"
                )
        elif not self._has_reported and (left := [name for name in unequal if name not in were_equal]):
            self._has_reported = True
            comm.warn(
                f"in step {self.step}, the replicas differ in {_where(comm, left, now)}. They are left as they are, "
                "since the script changes them outside an optimizer's step"
            )


def _where(comm: Communicator, names: Sequence[str], everyones: Sequence[Fingerprints]) -> str:
    worker = next(k for k, theirs in enumerate(everyones) if theirs[names[0]] != everyones[0][names[0]])
    return f"{len(names)} of {len(everyones[0])} parameters, first in '{names[0]}' on {comm.native.worker_name(worker)}"
