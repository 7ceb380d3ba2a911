"""Opens a process's one session, and sees to its end."""

import atexit
import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

from poseidon import _native
from poseidon._communicator import Communicator, describe
from poseidon._native import Error
from poseidon._session import Session

# A DataLoader's spawned processes run the script again, with all of mpirun's variables. This keeps them out of MPI.
_PARENT_VARIABLE = "_POSEIDON_PARENT"

_lock = threading.Lock()
_session: Session | None = None
_settings: dict[str, str] = {}


def init(**settings: object) -> Session:
    """Joins the job, or trains alone if no launcher started this process. A server rank serves here, then exits.

    It takes Poseidon's settings by name, as in `init(scheme="ps", block_size="1MiB")`; None leaves one unset.
    A later call returns the same session.
    """
    global _session, _settings
    values = {key: getattr(value, "value", value) for key, value in settings.items()}  # absl's flag holders.
    given = {key: _as_text(value) for key, value in values.items() if value is not None}
    with _lock:
        if _session is None:
            _session, _settings = Session(_join(given)), given
            offer_gpu()
        elif changed := [key for key in given if _settings.get(key) != given[key]]:
            raise Error(f"the session has started, so it is too late to set '{changed[0]}'; give it to the first init")
    return _session


def offer_gpu() -> None:
    """Gives each framework the GPU of the local rank, as soon as both the session and that framework are there."""
    if _session is None or _session.local_size == 1:
        return
    if _session.local_rank > 0 and "torch" in sys.modules:
        importlib.import_module("poseidon.torch._base.cuda").take(_session.local_rank)
    if "poseidon.tensorflow" in sys.modules:
        importlib.import_module("poseidon.tensorflow._base.gpus").take(_session.local_rank, _session.local_size)


def communicator() -> Communicator:
    """For the adapters. It starts the session if nobody has."""
    return init()._comm


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _join(settings: dict[str, str]) -> Communicator:
    if _PARENT_VARIABLE in os.environ and settings.get("distributed") != "False":
        return Communicator(None, *map(int, os.environ[_PARENT_VARIABLE].split()))
    with _ended_by_ctrl_c():
        native = _native.open_session(settings)
    if native.is_server:
        native.close()
        sys.exit(0)
    ranks = native.rank, native.size, native.local_rank, native.local_size
    comm = Communicator(native, *ranks)
    if native.size + native.server_count > 1:
        os.environ[_PARENT_VARIABLE] = " ".join(map(str, ranks))
        atexit.register(_leave, comm, os.getpid())
    else:
        atexit.register(_native.stop_answering_signals)  # mpi4py closes the session once Python has ended.
    return comm


@contextlib.contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """MPI's start waits for every rank, and cannot be interrupted."""
    is_ours = threading.current_thread() is threading.main_thread()
    is_ours = is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _native.watch_ctrl_c()


def _leave(comm: Communicator, pid: int) -> None:
    """The extension closes the session later, when the exit status is known."""
    if os.getpid() != pid:
        return
    uncaught = getattr(sys, "last_value", None)
    try:
        # A prompt, or pytest, leaves behind exceptions that did not end the process. Those have no outermost frame.
        if uncaught and uncaught.__traceback__.tb_frame.f_back is None and not hasattr(sys, "ps1"):
            comm.native.fail(describe(uncaught))
        else:
            comm.settled()
    except Error:
        pass  # The job has failed, and its cause has been printed.
    finally:
        _native.stop_answering_signals()
