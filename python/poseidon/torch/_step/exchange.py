"""The end of one backward, for one model, once the workers have each other's reports.

Most gradients left during backward, in the *first round*. A *second round* carries what could not: all of them before
the first plan, those of new parameters, parts that came after their parameter had left, and bases that differ.
"""

from collections.abc import Callable, Mapping, Sequence

from poseidon._communicator import Communicator
from poseidon._fingerprints import differing
from poseidon._native import Error
from poseidon.torch._base.copies import copy_from, fingerprints_of
from poseidon.torch._gradients.sparse import sparse_mean
from poseidon.torch._step.replica import Replica, Report


def check(comm: Communicator, reports: Mapping[int, Report], has_counts: bool) -> Error | None:
    """Takes the reports of the workers that still train. Returns why the mean of their gradients would be wrong."""
    # A backward that one worker takes alone, through `.module`, must not pass for its part in the others' step.
    workers = {report["went_forward"]: worker for worker, report in reports.items()}
    if True in workers and False in workers:
        return Error(
            f"{comm.native.worker_name(workers[True])} called the DataParallel model before this backward, but "
            f"{comm.native.worker_name(workers[False])} did not. Put a backward that one worker takes alone under "
            "no_sync()"
        )
    if names := differing([report["assumed_buffers"] for report in reports.values()]):
        return Error(
            f"this backward's forward was in eval mode, where nothing is sent, and the buffer '{names[0]}' differed "
            "between the workers. Call `model.train()`, and then `eval()` on the layers that need it"
        )
    if has_counts and any(report["is_under_ddp"] for report in reports.values()):
        return Error("DistributedDataParallel wraps this model too, and ignores set_samples. Drop that wrapper")
    return None


def finish(
    comm: Communicator, replica: Replica, everyones: Sequence[Report], trainers: Sequence[int], weights: Sequence[int]
) -> Sequence[Callable[[], object]]:
    """`trainers` are the workers that have not run out of data. Returns the hooks that are now due."""
    reports = {worker: everyones[worker] for worker in trainers}
    takes_part = comm.rank in reports
    names = {name for report in reports.values() for name in report["bases"]}
    own_bases = {name for name in names if len({report["bases"].get(name) for report in reports.values()}) > 1}
    unplanned = {name for report in reports.values() for name in report["unplanned"]}
    unplanned |= {name for name in own_bases if replica.slots[name].route is None}

    # These go first, so that the link has the first round's traffic to carry while they are summed.
    sparse = {}
    for name in sorted({name for report in reports.values() for name in report["sparse"]}):
        extents = [reports[k]["sparse"].get(name) if k in reports else None for k in range(comm.size)]
        slot = replica.slots[name]
        sparse[name] = sparse_mean(comm, slot.parameter.detach(), slot.sparse, extents, weights)
    replica.receive()
    if unplanned or any(report["rows_have_changed"] for report in reports.values()):
        replica.plan(unplanned)
    if own_bases or any(report["has_unsent"] for report in reports.values()):
        replica.set_weight(weights[comm.rank])
        replica.send_rest({replica.slots[name] for name in own_bases if takes_part})
        replica.receive()

    slots = replica.slots if takes_part else {}
    hooks = [hook for name, slot in slots.items() for hook in slot.deliver(sparse.get(name))]

    replica.buffers.keep(trainers[0], [report["buffers"] for report in everyones])
    if len(reports) == comm.size:
        _check_drift(comm, replica, list(reports.values()))
    return hooks


def _check_drift(comm: Communicator, replica: Replica, reports: Sequence[Report]) -> None:
    def make_equal(names: Sequence[str], _: str) -> None:
        weights = replica.weights()
        copy_from(comm, 0, [weights[name] for name in names])

    if any(report["starts_step"] for report in reports):
        samples = [report["sample"] for report in reports]
        replica.drift.run(
            comm, lambda: fingerprints_of(replica.weights()), make_equal, samples, replica.written_since_update
        )
    replica.was_updated = False
