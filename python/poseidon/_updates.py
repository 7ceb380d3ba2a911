"""What the adapters tell `_native.UpdateExchange`."""

Addresses = tuple[list[int], int | None]
"""One for each tensor, or 0 to pass it by. Then the stream, if the tensors are on a GPU."""

Adaptation = tuple[float, float]
"""An optimizer's forgetting and its momentum, as in runtime/updates/gain.h."""

NO_ADAPTATION: Adaptation = 0, 0
