"""Tells which of the workers' tensors differ, from a few bytes about each."""

from collections.abc import Sequence

Fingerprints = dict[str, tuple[str, int]]
"""For each name, the tensor's form, as in "float32 [3, 4]", and its checksum."""


def differing(everyones: Sequence[Fingerprints]) -> list[str]:
    """Leaves out what differs in form too, such as a cache that grows with a worker's longest input."""
    return [
        name
        for name, (form, value) in everyones[0].items()
        if all(name in theirs and theirs[name][0] == form for theirs in everyones)
        and any(theirs[name][1] != value for theirs in everyones)
    ]
