"""What a user sees of the workers, and can type to them."""

import os
import pty
import sys

import pytest

DEEP_FAILURE = """
import os, sys, time

def descend(depth):
    if depth == 0:
        raise ValueError("the real fault")
    return (descend if depth % 2 else go_on)(depth - 1)

def go_on(depth):
    return descend(depth)

def outermost():
    try:
        descend(30)
    except ValueError as error:
        raise RuntimeError("its wrapping") from error

class Careless:
    def __del__(self):
        raise OSError("a later one")

if os.environ["RANK"] == "1":
    left_over = Careless()
    while not os.path.exists("ready"):
        time.sleep(0.05)
    outermost()
import signal
signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
print("the chief goes on", file=sys.stderr)
open("ready", "w").close()
time.sleep(600)
"""


@pytest.mark.parametrize("shown", ["chief", "host"])
def test_a_failure_shows_the_whole_traceback_of_the_worker_at_fault_and_no_other(here, shown, monkeypatch):
    monkeypatch.delenv("PYTHON_LAZY_GC")  # The last traceback comes when Python takes the script apart.
    (here.folder / "train.py").write_text(DEEP_FAILURE)
    job = here.start("-n", 2, "--show", shown, "--", sys.executable, "train.py")
    assert job.status == 1
    assert job.stderr.count("Traceback (most recent call last)") == 3
    assert job.stderr.count("in go_on") == 15
    assert "the chief goes on" in job.stderr
    assert "ZeroDivisionError" not in job.stderr
    assert "ZeroDivisionError" in here.log("worker0")


def test_a_traceback_that_the_script_survives_is_shown(here):
    code = "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()"
    assert "ZeroDivisionError" in here.run("-n", 1, "--", sys.executable, "-c", code).stderr


def test_every_workers_output_can_be_shown_with_its_rank(here):
    job = here.run("-n", 3, "--show", "all", "--", "sh", "-c", r'echo "out $RANK"; printf "err $RANK" >&2')
    assert sorted(job.stdout.splitlines()) == [f"[worker {rank}] out {rank}" for rank in range(3)]
    assert {f"[worker {rank}] err {rank}" for rank in range(3)} <= set(job.stderr.splitlines())


@pytest.mark.parametrize("source", ['"$@" < numbers', 'cat numbers | "$@"'])
def test_the_chief_alone_reads_standard_input_on_another_host(hosts, source):
    site = hosts(2)
    (site.folder / "numbers").write_bytes(numbers := os.urandom(300_000))
    site.run(*site.config([1, 0]), "--", "sh", "-c", "cat > read$RANK", through=["sh", "-c", source, "sh"])
    assert [(site.folder / f"read{rank}").read_bytes() for rank in range(2)] == [numbers, b""]


@pytest.mark.parametrize("loop", ["{} < names", "cat names | {}"])
def test_a_job_that_reads_nothing_leaves_standard_input_to_the_shell(here, loop):
    (here.folder / "names").write_text("one\ntwo\n")
    line = loop.format('while read -r name; do "$@" "$name"; done')
    job = here.run("-n", 1, "--", "sh", "-c", "sleep 0.3; echo $0", through=["sh", "-c", line, "sh"])
    assert job.stdout == "one\ntwo\n"


def test_a_breakpoint_on_the_chief_takes_commands_from_a_terminal(here, cleanup):
    keyboard, terminal = pty.openpty()
    for each in (keyboard, terminal):
        cleanup.callback(os.close, each)
    code = "import os\nanswer = 6\nif os.environ['RANK'] == '0': breakpoint()\nprint('it goes on')"
    job = here.start(
        "-n", 2, "--", sys.executable, "-c", code, through=["sh", "-c", f'"$@" < {os.ttyname(terminal)}', "sh"]
    )
    job.wait_for("(Pdb) ")
    os.write(keyboard, b"p f'it is {answer * 7}'\n")
    job.wait_for("it is 42")
    os.write(keyboard, b"continue\n")
    assert "it goes on" in job.succeeded().stdout
