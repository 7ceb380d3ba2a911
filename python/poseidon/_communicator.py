"""The workers of the job, as the adapters talk to them."""

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from poseidon import _native
from poseidon._native import Error, JobFailed, WorkerFinished
from poseidon._samples import SampleCount

Value = TypeVar("Value")


def describe(error: BaseException) -> str:
    """In one line, as in "ValueError: no such file"."""
    text = " ".join("".join(traceback.format_exception_only(error)).split())
    return text[:1000].encode(errors="replace").decode()


class Communicator:
    """In a worker's child process, it knows the ranks but has no `native` session to talk through."""

    def __init__(self, native: _native.Session | None, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self.unfinished: list[Callable[[], None]] = []
        """Each ends what a step that raised has left under way. They run before any other traffic."""
        self.is_asynchronous = native is not None and native.is_asynchronous
        self.compresses = native is not None and native.compresses
        self.equalisers: list[Callable[[], None]] = []
        """Collectives that make the replicas equal, where compression lets them differ."""
        self.exchanges = size > 1 or (native is not None and native.is_traced)
        """Whether gradients pass through the runtime. A lone worker's do only for the sake of the trace."""
        self.samples = SampleCount()
        self.collectives_made = 0
        self.ended_steps = 0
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

    def allgather(self, call: str, mine: Value) -> list[Value]:
        """Every worker's value, by way of JSON."""
        return [json.loads(text) for text in self.native.allgather_text(call, json.dumps(mine))]

    def require_same_parameters(self, descriptions: Sequence[str]) -> None:
        """A collective. If the workers' differ, all raise an error that shows both sides."""
        self.native.require_equal("models", [(f"parameter {k}", each) for k, each in enumerate(descriptions)])

    @contextlib.contextmanager
    def all_or_nothing(self, remedy_for_uneven_data: str) -> Iterator[None]:
        """Half an exchange cannot be taken back, and the others must not wait for the rest."""
        try:
            yield
        except WorkerFinished as error:
            raise JobFailed(f"{error}. {remedy_for_uneven_data}") from None
        except JobFailed:
            raise
        except BaseException as error:
            if self.can_talk:
                self.native.fail(describe(error))
            raise

    def warn(self, text: str) -> None:
        if self.rank == 0:
            print(f"poseidon: warning: {text}", file=sys.stderr, flush=True)
