"""Where the workers wait for each other within a step.

Each says its *word*. Workers need not be at the same point: one may take a forward more than another, or have run out
of data. So all meetings of a step are one collective, where whoever is further on helps the others, and speaks again.
"""

from collections.abc import Callable
from typing import Any, Literal, TypedDict

from poseidon._communicator import Communicator
from poseidon._native import Error

State = Literal["starts", "shares", "trains", "raised", "joined"]
"""A forward starts, a layer shares values, a backward has ended or has raised, or the worker has no data left."""


class Word(TypedDict):
    state: State
    subject: Any
    """For "starts", the model's number. For "shares", the layer's call in words."""
    content: Any


class Meetings:
    def __init__(self, comm: Communicator, on_start: Callable[[list[Word]], None]) -> None:
        """`on_start` is a collective that serves the workers whose forward starts."""
        self.count = 0
        self.step = 1
        self._comm = comm
        self._on_start = on_start

    def meet(self, mine: Word) -> list[Word]:
        while True:
            words = self._comm.allgather(f"the gradients of step {self.step}", mine)
            self.count += 1
            states = {word["state"] for word in words}
            if "starts" in states:
                self._on_start(words)
                if mine["state"] == "starts":
                    return words
            elif "shares" in states:
                self._check_alike(words)
                if mine["state"] == "shares":
                    return words
            else:
                return words

    def _check_alike(self, words: list[Word]) -> None:
        places = {_place_of(word): worker for worker, word in enumerate(words) if word["state"] != "joined"}
        if len(places) > 1:
            first, second, *_ = (f"{self._comm.native.worker_name(k)} is {place}" for place, k in places.items())
            raise Error(f"{first}, but {second}. All workers must pass through such a layer together")


def _place_of(word: Word) -> str:
    return {"trains": "at the end of backward", "raised": "after a backward that raised"}.get(
        word["state"], f"in {word['subject']}"
    )
