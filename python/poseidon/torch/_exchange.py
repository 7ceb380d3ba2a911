"""The end of one backward, for one model, once the workers have each other's reports.

Most gradients left during backward, in the *first round*. A *second round* carries what could not: all of them before
the first plan, those of new parameters, parts that came after their parameter had left, and bases that differ.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from poseidon._native import Error
from poseidon._prints import differing
from poseidon._session import Link
from poseidon.torch._copies import copy_from, prints_of
from poseidon.torch._replica import Replica, Report
from poseidon.torch._sparse import sparse_mean


def check_paths(link: Link, reports: Mapping[int, Report]) -> Error | None:
    """A backward that one worker takes alone, through `.module`, must not pass for its part in the others' step."""
    workers = {report["went_forward"]: worker for worker, report in reports.items()}
    if True not in workers or False not in workers:
        return None
    return Error(
        f"{link.native.worker_name(workers[True])} called the DataParallel model before this backward, but "
        f"{link.native.worker_name(workers[False])} did not. Put a backward that one worker takes alone under no_sync()"
    )


def finish(
    link: Link, replica: Replica, reports: Mapping[int, Report], divisor: int, weight: int
) -> Sequence[Callable[[], None]]:
    """`reports` are those of the workers that still train, and `weight` is this one's. Returns the hooks now due."""
    first = next(iter(reports))
    takes_part = link.place.rank in reports
    names = {name for report in reports.values() for name in report["bases"]}
    own_bases = {name for name in names if len({report["bases"].get(name) for report in reports.values()}) > 1}
    unplanned = {name for report in reports.values() for name in report["unplanned"]}
    unplanned |= {name for name in own_bases if replica.slots[name].route is None}

    # These go first, so that the link has the first round's traffic to carry while they are summed.
    sparse = {}
    for name in sorted({name for report in reports.values() for name in report["sparse"]}):
        extents = [reports[k]["sparse"].get(name) if k in reports else None for k in range(link.place.size)]
        slot = replica.slots[name]
        sparse[name] = sparse_mean(link, slot.parameter.detach(), slot.sparse, extents, divisor)
    replica.receive()
    if unplanned or any(report["rows_have_changed"] for report in reports.values()):
        replica.plan(unplanned)
    if own_bases or any(report["has_unsent"] for report in reports.values()):
        replica.set_weight(weight)
        replica.send_rest({replica.slots[name] for name in own_bases if takes_part})
        replica.receive()

    slots = replica.slots if takes_part else {}
    hooks = [partial(hook, slot.parameter) for name, slot in slots.items() for hook in slot.deliver(sparse.get(name))]

    buffers = replica.buffers()
    names_to_copy = differing([report["buffers"] for report in reports.values()])
    copy_from(link, first, [buffers[name] for name in names_to_copy])
    if len(reports) == link.place.size:
        _check_drift(link, replica, list(reports.values()))
    return hooks


def _check_drift(link: Link, replica: Replica, reports: Sequence[Report]) -> None:
    def make_equal(names: Sequence[str], _: str) -> None:
        parameters = replica.parameters()
        copy_from(link, 0, [parameters[name] for name in names])

    if any(report["starts_step"] for report in reports):
        samples = [report["sample"] for report in reports]
        replica.drift.run(link, lambda: prints_of(replica.parameters()), make_equal, samples)
    replica.was_updated = False
