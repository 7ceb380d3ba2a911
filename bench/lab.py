"""Test hosts on one machine: network namespaces on a private switch, from which no route leads out.

Each host has its own name, /dev/shm, private folder and sshd, and a link that can be shaped both ways, or cut. All
other files are shared. The accounts are the lab's own: root and ubuntu. It takes root to make the hosts.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.links import JUMBO_MTU, Links, run

SUBNET = "10.77.0"
USER_ID = 4242

# Ranks with one host name would take each other for neighbours, and bypass the link through shared memory.
START_HOST = """
hostname "$2"
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs "$1/private"
for file in hosts passwd shadow resolv.conf; do mount --bind "$1/$file" "/etc/$file"; done
mount --bind "$1/ssh_config" /etc/ssh/ssh_config
exec /usr/sbin/sshd -D -f "$1/sshd_config" -o "PidFile=$1/$2.pid"
"""


class Lab:
    """Hosts node0, node1 and so on. Make one with `make_lab`."""

    def __init__(self, size: int, folder: Path, sshd_options: Sequence[str], cleanup: contextlib.ExitStack) -> None:
        self.names = [f"node{host}" for host in range(size)]
        self.addresses = [f"{SUBNET}.{10 + host}" for host in range(size)]
        self.folder = folder
        self.private = folder / "private"  # Every account's home, and the TMPDIR of a login.
        self._cleanup = cleanup
        self._write_files(sshd_options)
        self._switch = self._add_namespace("switch")
        run("ip", "-n", self._switch, "link", "add", "br0", "up", "mtu", JUMBO_MTU, "type", "bridge")
        self._namespaces = [self._add_namespace(name) for name in self.names]
        self._daemons = [self._start_host(host) for host in range(size)]
        self.links = Links(self._switch, self._namespaces, cleanup)

    def cut(self, host: int) -> None:
        """Pulls the host's cable."""
        run("ip", "-n", self._switch, "link", "set", f"port{host}", "down")

    def reconnect(self, host: int) -> None:
        run("ip", "-n", self._switch, "link", "set", f"port{host}", "up")

    def add_network(self, host: int, interface: str, address: str) -> None:
        """Gives the host a second card, on a switch that joins only the cards of that name."""
        switch = ["ip", "-n", self._switch, "link"]
        if f" {interface}:" not in run(*switch):
            run(*switch, "add", interface, "up", "type", "bridge")
        port = f"{interface}-{host}"
        run(*switch, "add", port, "type", "veth", "peer", "name", interface, "netns", self._namespaces[host])
        run(*switch, "set", port, "master", interface, "up")
        self.run(host, "ip", "address", "add", address, "dev", interface)
        self.run(host, "ip", "link", "set", interface, "up")

    def run(self, host: int, *argv: str | Path) -> str:
        return run(*self.enter(host, self.folder), *argv)

    def path(self, host: int, path: Path) -> Path:
        """How to reach from outside what the host has at that path."""
        return Path(f"/proc/{self._daemons[host].pid}/root{path}")

    def enter(self, host: int, folder: Path) -> list[str]:
        """What to put before a command to run it on the host, in that folder."""
        return ["nsenter", "--target", str(self._daemons[host].pid), "--net", "--uts", "--mount", f"--wd={folder}"]

    def sent_bytes(self, host: int, interface: str = "eth0") -> int:
        """The counter of the host's interface."""
        lines = Path(f"/proc/{self._daemons[host].pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{interface}:")

    def processes(self, host: int) -> list[int]:
        return _processes_in(self._namespaces[host])

    def programs(self, host: int) -> dict[int, str]:
        """The names of the host's processes, apart from sshd's."""
        names = {}
        for pid in self.processes(host):
            with contextlib.suppress(OSError):
                names[pid] = Path(f"/proc/{pid}/comm").read_text().strip()
        return {pid: name for pid, name in names.items() if not name.startswith("sshd")}

    def _write_files(self, sshd_options: Sequence[str]) -> None:
        folder = self.folder
        folder.chmod(0o755)
        self.private.mkdir()
        for key in ("key.pem", "host_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        hosts = [f"{address} {name}" for address, name in zip(self.addresses, self.names, strict=True)]
        accounts = {"root": 0, "sshd": 65534, "ubuntu": USER_ID}
        files = {
            "hosts": ["127.0.0.1 localhost", *hosts],
            "passwd": [f"{name}:*:{number}:{number}::{self.private}:/bin/bash" for name, number in accounts.items()],
            "shadow": [f"{name}:*:::::::" for name in accounts],
            "resolv.conf": [],
            "known_hosts": ["* " + (folder / "host_key.pub").read_text()],
            "ssh_config": [f'IdentityFile "{folder}/key.pem"', f'UserKnownHostsFile "{folder}/known_hosts"'],
            "sshd_config": [
                *sshd_options,
                f'SetEnv "TMPDIR={self.private}"',
                f'HostKey "{folder}/host_key"',
                f'AuthorizedKeysFile "{folder}/key.pem.pub"',
                "StrictModes no",
                "PasswordAuthentication no",
                "MaxStartups 200",
            ],
        }
        for name, lines in files.items():
            (folder / name).write_text("\n".join(lines) + "\n")
        Path("/run/sshd").mkdir(exist_ok=True)

    def _add_namespace(self, name: str) -> str:
        namespace = f"{self.folder.name}-{name}"
        run("ip", "netns", "add", namespace)
        self._cleanup.callback(_remove_namespace, namespace)
        return namespace

    def _start_host(self, host: int) -> subprocess.Popen[bytes]:
        namespace, name, port = self._namespaces[host], self.names[host], f"port{host}"
        far_end = ["peer", "name", port, "netns", self._switch, "mtu", JUMBO_MTU]
        run("ip", "link", "add", "eth0", "netns", namespace, "mtu", JUMBO_MTU, "type", "veth", *far_end)
        run("ip", "-n", self._switch, "link", "set", port, "master", "br0", "up")
        run("ip", "-n", namespace, "address", "add", f"{self.addresses[host]}/24", "dev", "eth0")
        for interface in ("eth0", "lo"):
            run("ip", "-n", namespace, "link", "set", interface, "up")

        isolate = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount"]
        daemon = subprocess.Popen([*isolate, "sh", "-ec", START_HOST, "sh", str(self.folder), name])
        self._cleanup.enter_context(daemon)
        self._cleanup.callback(daemon.kill)
        deadline = time.monotonic() + 30
        while not (self.folder / f"{name}.pid").exists():
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"sshd did not start on {name}")
            time.sleep(0.02)
        return daemon


def _processes_in(namespace: str) -> list[int]:
    return [int(pid) for pid in run("ip", "netns", "pids", namespace).split()]


def _remove_namespace(namespace: str) -> None:
    for pid in _processes_in(namespace):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    run("ip", "netns", "delete", namespace)


@contextlib.contextmanager
def make_lab(size: int, sshd_options: Sequence[str] = ()) -> Iterator[Lab]:
    """At the end, the hosts and whatever runs on them are gone."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="poseidon-lab-", dir="/tmp")))
        yield Lab(size, folder, sshd_options, cleanup)
