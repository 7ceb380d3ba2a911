"""A script that is held for a resize loads its libraries, and runs none of the user's code."""

import os
import socket
import subprocess
import sys

import pytest

LIBRARIES = {"colorsys", "wave", "mailbox"}


@pytest.mark.parametrize(
    ("script", "helper", "early"),
    [
        ("'Text.'\nimport colorsys, helper\nN = [1]\nfrom mailbox import MH", "import wave\ndef f(): pass", LIBRARIES),
        ("import colorsys, helper, mailbox", "import os\nos.environ['A'] = '1'\nimport wave", {"colorsys"}),
        ("import os\nos.putenv('A', '1')\nimport colorsys, helper", "", set()),
        ("import colorsys\nif __name__ == '__main__': import helper\nimport wave", "", {"colorsys"}),
    ],
)
def test_it_loads_those_that_nothing_before_them_could_change(tmp_path, script, helper, early):
    (tmp_path / "helper.py").write_text(f"{helper}\nclass Ran: open('ran', 'w')")
    (tmp_path / "train.py").write_text(script)
    ours, theirs = socket.socketpair()
    env = os.environ | {"_POSEIDON_HOLD": str(theirs.fileno())}
    with ours, theirs, (tmp_path / "imports").open("w") as imports:
        command = [sys.executable, "-X", "importtime", "train.py"]
        with subprocess.Popen(command, cwd=tmp_path, env=env, pass_fds=[theirs.fileno()], stderr=imports) as python:
            ours.recv(1)
            loaded, has_run = set((tmp_path / "imports").read_text().split()), (tmp_path / "ran").exists()
            ours.send(b"!")
    assert (loaded & LIBRARIES, has_run) == (early, False)
    assert (python.returncode, (tmp_path / "ran").exists()) == (0, True)
