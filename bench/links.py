"""The links of the test hosts: their rates, their delay and loss, and the one between two sites."""

import contextlib
import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

JUMBO_MTU = "9000"


class Link(NamedTuple):
    bits_per_s: float
    round_trip_ms: float = 0
    loss_percent: float = 0
    """Of the packets in each direction."""


def run(*argv: str | Path) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


class Links:
    """Host k's `eth0` is plugged into `port{k}` of the bridge `br0`, which is in the switch's namespace."""

    def __init__(self, switch: str, namespaces: Sequence[str], cleanup: contextlib.ExitStack) -> None:
        self._switch = switch
        self._namespaces = namespaces
        self._cleanup = cleanup

    def set_rate(self, bits_per_s: float, hosts: Sequence[int] | None = None, burst_bytes: float = 256 << 10) -> None:
        for host in range(len(self._namespaces)) if hosts is None else hosts:
            _shape(self._namespaces[host], "eth0", bits_per_s, burst_bytes)
            _shape(self._switch, f"port{host}", bits_per_s, burst_bytes)

    def lengthen(self, link: Link, relay: Path) -> None:
        """Puts that between any two hosts, with the Internet's MTU. `relay` is the program `bench_relay`."""
        self.set_rate(link.bits_per_s, burst_bytes=short_burst(link.bits_per_s))
        for namespace in self._namespaces:
            run("ip", "-n", namespace, "link", "set", "eth0", "mtu", "1500")
        # A round trip crosses two hosts' links, twice.
        self._delay([f"port{host}" for host in range(len(self._namespaces))], link.round_trip_ms / 4, link, relay)

    def split(self, far_hosts: Sequence[int], bits_per_s: float) -> None:
        """Moves those hosts to a second switch, which one link of that rate joins to the first."""
        self._ip("add", "br1", "up", "mtu", JUMBO_MTU, "type", "bridge")
        self._ip("add", "trunk0", "mtu", JUMBO_MTU, "type", "veth", "peer", "name", "trunk1", "mtu", JUMBO_MTU)
        for side in (0, 1):
            self._ip("set", f"trunk{side}", "master", f"br{side}", "up")
            _shape(self._switch, f"trunk{side}", bits_per_s, short_burst(bits_per_s))
        for host in far_hosts:
            self._ip("set", f"port{host}", "master", "br1")

    def bytes_between_sites(self) -> list[int]:
        """So far, in each direction. Every packet's headers are in it."""
        shapers = [run("tc", "-n", self._switch, "-s", "-j", "qdisc", "show", "dev", f"trunk{side}") for side in (0, 1)]
        return [json.loads(shaper)[0]["bytes"] for shaper in shapers]

    def _ip(self, *words: str) -> str:
        return run("ip", "-n", self._switch, "link", *words)

    def _delay(self, ports: Sequence[str], delay_ms: float, link: Link, relay: Path) -> None:
        taps = []
        for port in ports:
            self._ip("add", f"{port}-late", "up", "type", "bridge")
            self._ip("set", port, "master", f"{port}-late")
            for tap, bridge in ((f"{port}-near", f"{port}-late"), (f"{port}-far", "br0")):
                run("ip", "-n", self._switch, "tuntap", "add", tap, "mode", "tap")
                self._ip("set", tap, "txqueuelen", "10000", "master", bridge, "up")
                taps.append(tap)
        enter = ["ip", "netns", "exec", self._switch, "nice", "-n", "-10"]
        process = subprocess.Popen([*enter, str(relay), str(delay_ms), str(link.loss_percent), *taps])
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        deadline = time.monotonic() + 30
        while "NO-CARRIER" in self._ip("show") or "state disabled" in run("bridge", "-n", self._switch, "link"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{relay} did not start")
            time.sleep(0.05)


def short_burst(bits_per_s: float) -> float:
    """2 ms of the link. A longer burst would hide a slow link from a short transfer."""
    return max(bits_per_s / 8 * 0.002, 16_000)


def _shape(namespace: str, device: str, bits_per_s: float, burst_bytes: float) -> None:
    shaper = ["tbf", "rate", f"{bits_per_s:.0f}bit", "burst", f"{burst_bytes:.0f}", "limit", "32mb"]
    run("tc", "-n", namespace, "qdisc", "replace", "dev", device, "root", *shaper)
