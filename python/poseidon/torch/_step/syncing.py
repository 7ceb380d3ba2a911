"""Which backward synchronises. As under DDP, it is the forward that `no_sync` must cover."""


class SyncRule:
    def __init__(self) -> None:
        self.is_enabled = True
        """False under `no_sync`."""
        self._last_forward = True
        self._forwards: set[bool] = set()
        """`is_enabled` at each forward since the last backward."""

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
