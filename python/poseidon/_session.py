"""A worker's part in a job."""

from typing import Any, Literal, TypeVar, cast

from poseidon._collectives import Allgather, Allreduce, Broadcast
from poseidon._communicator import Communicator
from poseidon._stores import stores_of

Value = TypeVar("Value")


class Session:
    """Made by `poseidon.init`.

    Every worker calls the collectives in the same order, with values of one shape and type. They take numbers, NumPy
    arrays and tensors, leave them as they are, and return a result of the same kind, bit for bit equal on all workers.
    Gradients flow back through them, and every worker's backward must then pass through the result.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._is_closed = False

    def __repr__(self) -> str:
        return f"<poseidon.Session: worker {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        """Among the workers, from 0."""
        return self._comm.rank

    @property
    def size(self) -> int:
        """The number of workers."""
        return self._comm.size

    @property
    def local_rank(self) -> int:
        """Among the workers on this host."""
        return self._comm.local_rank

    @property
    def local_size(self) -> int:
        return self._comm.local_size

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def global_step(self) -> int:
        """The job's count of steps, as this worker knows it. Under staleness, every worker's steps count."""
        return self._comm.count_steps()

    @property
    def compression(self) -> str:
        """What that setting comes to at present, as in "off", "gradients at 4 bits" or "updates at 1 bit"."""
        return self._comm.native.compression

    @property
    def should_stop(self) -> bool:
        """Whether psd_run has been told to stop. It changes in the same step on every worker, and costs nothing.

        Once a program has looked here, psd_run gives it time to save and exit.
        """
        return self._comm.native.should_stop

    def allreduce(self, value: Value, op: Literal["sum", "mean", "min", "max"] = "sum") -> Value:
        """The workers' values, combined element by element."""
        return cast(Value, Allreduce(self._comm, op)(value))

    def broadcast(self, value: Value, root: int = 0) -> Value:
        """The value of worker `root`."""
        return cast(Value, Broadcast(self._comm, root)(value))

    def allgather(self, value: object) -> Any:
        """The workers' values along a new first axis. Python's numbers come back as a list."""
        return Allgather(self._comm)(value)

    def barrier(self) -> None:
        """Under staleness or compression, it also gives every worker the same parameters, with all updates so far."""
        native = self._comm.settled()
        for make_equal in self._comm.equalisers:
            make_equal()
        stores_of(self._comm).finish() if self._comm.is_asynchronous else native.barrier()

    def close(self) -> None:
        """Waits until every worker has finished, and leaves the job. Otherwise that happens when the process exits.

        Under staleness or compression, every worker then has the final parameters.
        """
        native = self._comm.settled()
        if not self._is_closed:
            self._is_closed = True
            for make_equal in self._comm.equalisers:
                make_equal()
            stores_of(self._comm).finish()
        native.close()
