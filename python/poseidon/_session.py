"""A worker's part in a job."""

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar, cast

from poseidon import _native
from poseidon._collectives import Allgather, Allreduce, Broadcast
from poseidon._native import Error, JobFailed
from poseidon._samples import SampleCount
from poseidon._stores import Stores

Value = TypeVar("Value")


def describe(error: BaseException) -> str:
    """In one line, as in "ValueError: no such file"."""
    text = " ".join("".join(traceback.format_exception_only(error)).split())
    return text[:1000].encode(errors="replace").decode()


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


class Link:
    """The session as the adapters use it. In a worker's child process, it knows the place but cannot talk."""

    def __init__(self, place: Place, native: _native.Session | None) -> None:
        self.place = place
        self.unfinished: list[Callable[[], None]] = []
        """Each ends what a step that raised has left under way. They run before any other traffic."""
        self.is_asynchronous = native is not None and native.is_asynchronous
        self.exchanges = place.size > 1 or (native is not None and native.is_traced)
        """Whether gradients pass through the runtime. A lone worker's do only for the sake of the trace."""
        self.stores = Stores(self)
        self.samples = SampleCount()
        self.collectives_made = 0
        self.global_step = 0
        self.count_steps: Callable[[], int] = lambda: self.global_step
        """A framework that counts them itself replaces this."""
        self._native = native

    @property
    def can_talk(self) -> bool:
        return self._native is not None

    @property
    def native(self) -> _native.Session:
        if self._native is None:
            raise Error("only a worker itself can talk to the others, and this process is a worker's child")
        return self._native

    def settled(self) -> _native.Session:
        for finish in list(self.unfinished):
            finish()
        return self.native

    def together(self) -> _native.Session:
        """For one of the user's collectives."""
        self.stores.clear_the_way()
        return self.settled()

    def share(self, call: str, mine: Value) -> list[Value]:
        """Every worker's value, by way of JSON."""
        return [json.loads(text) for text in self.native.share(call, json.dumps(mine))]

    @contextlib.contextmanager
    def all_or_nothing(self, remedy_for_uneven_data: str) -> Iterator[None]:
        """Half an exchange cannot be taken back, and the others must not wait for the rest."""
        try:
            yield
        except JobFailed as error:
            if "has finished, but" in str(error):
                raise JobFailed(f"{error}. {remedy_for_uneven_data}") from None
            raise
        except BaseException as error:
            if self.can_talk:
                self.native.fail(describe(error))
            raise

    def warn(self, text: str) -> None:
        if self.place.rank == 0:
            print(f"poseidon: warning: {text}", file=sys.stderr, flush=True)


class Session:
    """Made by `poseidon.init`.

    Every worker calls the collectives in the same order, with values of one shape and type. They take numbers, NumPy
    arrays and tensors, leave them as they are, and return a result of the same kind, bit for bit equal on all workers.
    Gradients flow back through them, and every worker's backward must then pass through the result.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._is_closed = False

    def __repr__(self) -> str:
        return f"<poseidon.Session: worker {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        """Among the workers, from 0."""
        return self._link.place.rank

    @property
    def size(self) -> int:
        """The number of workers."""
        return self._link.place.size

    @property
    def local_rank(self) -> int:
        """Among the workers on this host."""
        return self._link.place.local_rank

    @property
    def local_size(self) -> int:
        return self._link.place.local_size

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def global_step(self) -> int:
        """The job's count of steps, as this worker knows it. Under staleness, every worker's steps count."""
        return self._link.count_steps()

    @property
    def should_stop(self) -> bool:
        """Whether psd_run has been told to stop. It changes in the same step on every worker, and costs nothing.

        Once a program has looked here, psd_run gives it time to save and exit.
        """
        return self._link.native.should_stop

    def allreduce(self, value: Value, op: Literal["sum", "mean", "min", "max"] = "sum") -> Value:
        """The workers' values, combined element by element."""
        return cast(Value, Allreduce(self._link, op)(value))

    def broadcast(self, value: Value, root: int = 0) -> Value:
        """The value of worker `root`."""
        return cast(Value, Broadcast(self._link, root)(value))

    def allgather(self, value: object) -> Any:
        """The workers' values along a new first axis. Python's numbers come back as a list."""
        return Allgather(self._link)(value)

    def barrier(self) -> None:
        """Under staleness, it also gives every worker the same parameters, with all updates so far."""
        native = self._link.settled()
        self._link.stores.finish() if self._link.is_asynchronous else native.barrier()

    def close(self) -> None:
        """Waits until every worker has finished, and leaves the job. Otherwise that happens when the process exits.

        Under staleness, every worker then has the final parameters.
        """
        native = self._link.settled()
        if not self._is_closed:
            self._is_closed = True
            self._link.stores.finish()
        native.close()
