"""Gives all workers one worker's values of some variables. Only the variables that differ travel."""

from collections.abc import Sequence

import numpy as np

from poseidon._arrays import as_bytes
from poseidon._fingerprints import Fingerprints, differing
from poseidon._native import checksum
from poseidon._start import communicator
from poseidon.tensorflow._base.meeting import Stage, meet
from poseidon.tensorflow._base.variables import Named, Run, form_of, read, write


def fingerprints_of(variables: Named, run: Run = None) -> Fingerprints:
    found = ((name, read(variable, run)) for name, variable in variables.items())
    return {name: (form_of(variables[name]), checksum(as_bytes(each))) for name, each in found if each is not None}


def _copy(variables: Named, everyones: Sequence[Fingerprints], root: int = 0, run: Run = None) -> None:
    for name in differing(everyones):
        values = np.array(read(variables[name], run))
        communicator().native.broadcast(as_bytes(values), root)
        if communicator().rank != root:
            write(variables[name], values, run)


def broadcast(call: str, variables: Named, root: int = 0, run: Run = None) -> None:
    """A collective. An error names it as `call`."""
    _copy(variables, communicator().allgather(call, fingerprints_of(variables, run)), root, run)


def try_broadcast(variables: Named) -> bool:
    """From the chief, if every worker has come here. Returns whether all the variables are equal now."""
    messages = meet(Stage.weights, (len(variables), fingerprints_of(variables))).values()
    if len(messages) < communicator().size:
        return False
    _copy(variables, [fingerprints for _, fingerprints in messages])
    return all(len(fingerprints) == count for count, fingerprints in messages)
