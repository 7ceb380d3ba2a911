"""Tasks that are whole nodes, as psd_torchrun starts them, and torchrun's variables."""

import pytest

PLACE = "echo place $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $ROLE_RANK"
TOKEN = {"POSEIDON_TOKEN": "0123456789abcdef0123456789abcdef"}


def places(job):
    return sorted(line.removeprefix("place ") for line in job.succeeded().stdout.splitlines() if "place " in line)


@pytest.mark.parametrize(("indices", "first_host"), [((0, 1), 0), (("any", "any"), 1)])
def test_nodes_of_unequal_size_meet_and_each_shows_its_own_workers(hosts, indices, first_host):
    site = hosts(2)
    flags = ["--tasks", 2, "--meet", f"tcp://{site.lab.addresses[first_host]}:29400", "--show", "host"]
    first, second = (
        site.start(
            *flags, "--task_index", index, "--task_workers", workers, "--", "sh", "-c", PLACE, host=host, env=TOKEN
        )
        for index, workers, host in zip(indices, (2, 3), (first_host, 1 - first_host), strict=True)
    )
    assert places(first) == ["0/5 0/2 0/2 0", "1/5 1/2 0/2 1"]
    assert places(second) == ["2/5 0/3 1/2 2", "3/5 1/3 1/2 3", "4/5 2/3 1/2 4"]


def test_nodes_without_indices_on_one_machine_choose_one_chief(hosts):
    site = hosts(1)
    flags = ["--tasks", 3, "--task_index", "any", "--task_workers", 1, "--meet", "tcp://localhost:29400"]
    jobs = [site.start(*flags, "--", "sh", "-c", PLACE) for _ in range(3)]
    assert sorted(places(job) for job in jobs) == [[f"{rank}/3 0/1 {rank}/3 {rank}"] for rank in range(3)]


def test_a_restarted_worker_knows_how_often(here):
    line = 'echo "$TORCHELASTIC_RESTART_COUNT of $TORCHELASTIC_MAX_RESTARTS"; [ $TORCHELASTIC_RESTART_COUNT = 1 ]'
    assert here.run("-n", 1, "--max_restarts", 2, "--", "sh", "-c", line).stdout == "0 of 2\n1 of 2\n"
