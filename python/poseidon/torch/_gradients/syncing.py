"""Which backward synchronises. As under DDP, it is the forward that `no_sync` must cover."""

from collections.abc import Sequence


class SyncRule:
    """`DataParallel`'s. It also averages a backward whose forward has passed the wrapper by."""

    def __init__(self) -> None:
        self.is_enabled = True
        """False under `no_sync`."""
        self._last_forward = True
        self._forwards: set[bool] = set()
        """`is_enabled` at each forward since the last backward."""

    def prepare_for_backward(self) -> None:
        """As if a forward had just been made outside `no_sync`."""
        self._last_forward = True
        self._forwards.add(True)

    def note_forward(self, evaluates: bool) -> bool:
        """Returns whether the forward before this one was to synchronise."""
        before, self._last_forward = self._last_forward, self.is_enabled
        if not (evaluates and self.is_enabled):  # It would wait for a backward that is not its own.
            self._forwards.add(self.is_enabled)
        return before

    def note_backward(self) -> None:
        self._forwards.clear()

    @property
    def backward_syncs(self) -> bool:
        """Where the forwards leave it open, as when they passed the wrapper by, the backward's own place counts."""
        if not self._forwards:
            return self.is_enabled
        return self._last_forward or (True in self._forwards and self.is_enabled)


class DdpRule:
    """DDP's own: a backward synchronises if, and only if, DDP has prepared for it since the last one."""

    def __init__(self) -> None:
        self.backward_syncs = False
        self.is_in_forward = False
        """In one that will prepare for a backward."""

    def prepare_for_backward(self) -> None:
        self.backward_syncs, self.is_in_forward = True, False

    def note_backward(self) -> None:
        self.backward_syncs = False


def all_agree(rules: Sequence[SyncRule | DdpRule]) -> bool:
    """For a parameter that has several wrappers. Each DDP acts by itself, but any `DataParallel` can hold back."""
    if len(rules) == 1:
        return rules[0].backward_syncs
    ours = [rule.backward_syncs for rule in rules if isinstance(rule, SyncRule)]
    return any(rule.backward_syncs for rule in rules if isinstance(rule, DdpRule)) or (bool(ours) and all(ours))
