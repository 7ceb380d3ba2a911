"""Hosts whose links differ. No speed is asserted."""

import json
import re

from launcher.site import wait_until


def test_a_host_with_a_slow_link_is_named_in_the_plan_and_in_the_status(hosts):
    """The planner's transfer takes over half a second on that link, and a millisecond on the others."""
    site = hosts(3)
    site.lab.links.set_rate(1.5e6, hosts=[1], burst_bytes=16_000)
    job = site.start(*site.config([0, 1, 2]), "--", "scenario", "until_stopped").wait_for("step 2")
    assert "Sites: node0, node2 | node1." in job.stdout
    assert "node1 has a slow link: the other hosts reach each other " in job.stdout
    wait_until(lambda: re.search(r"\nworker +1 .* slow link\n", site.run("--status").stdout), job.__repr__)
    nodes = json.loads(site.run("--status=json").stdout)["nodes"]
    assert [node["slow_link"] for node in nodes if node["role"] == "worker"] == [False, True, False]
    site.stop_training()
    job.succeeded()
