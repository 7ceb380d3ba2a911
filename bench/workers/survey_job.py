"""A job whose chief prints, as JSON, where each worker runs. Test hosts and containers can share a machine."""

import json
import os
import socket
from pathlib import Path

from poseidon._start import communicator

if __name__ == "__main__":
    machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    mine = {"host": socket.gethostname(), "machine": machine, "cores": len(os.sched_getaffinity(0))}
    print(json.dumps({"workers": communicator().allgather("the survey", mine)}))
