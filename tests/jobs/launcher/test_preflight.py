"""A host that cannot do its part is named, with the remedy, before anything starts."""

import os
import shutil
import signal

import pytest

from launcher.site import wait_until


def problems(site, *arguments, **options):
    lines = site.refusal(*arguments, **options).splitlines()
    assert lines[0] == "psd_run: error: the job was not started:"
    wait_until(lambda: not site.logins())
    return dict(line.strip().split(": ", 1) for line in lines[1:])


def replace_on_host(site, host, program, body):
    site.script("double", body)
    site.lab.run(host, "mount", "--bind", site.folder / "double", program)


def test_an_unknown_host_key_is_not_accepted(hosts):
    site = hosts(2)
    known = site.lab.folder / "known_hosts"
    known.write_text("")
    assert problems(site, *site.config([0, 1])) == {
        "10.77.0.11": "cannot log in as root: Host key verification failed. Its host key is not known here. "
        "Run `ssh root@10.77.0.11` once, and check the key before you accept it"
    }
    assert known.read_text() == ""


def test_a_changed_host_key(hosts):
    site = hosts(2)
    (site.lab.folder / "known_hosts").write_text("* " + (site.lab.folder / "key.pem.pub").read_text())
    assert "ssh-keygen -R 10.77.0.11" in problems(site, *site.config([0, 1]))["10.77.0.11"]


def test_a_password_prompt(hosts):
    site = hosts(2, "PasswordAuthentication yes", "PubkeyAuthentication no")
    problem = problems(site, *site.config([0, 1], username="ubuntu"))["10.77.0.11"]
    assert problem.startswith("cannot log in as ubuntu: ")
    assert "cannot type a password or a passphrase. Install a key with `ssh-copy-id ubuntu@10.77.0.11`" in problem


def test_a_key_that_others_may_read_and_one_that_is_missing(hosts):
    site = hosts(2)
    config = site.config([0, 1], pem_file="key.pem")
    assert f"pem_file: cannot read {site.folder}/key.pem: No such file" in site.refusal(*config)
    shutil.move(site.lab.folder / "key.pem", site.folder)
    (site.folder / "key.pem").chmod(0o644)
    assert f"chmod 600 {site.folder}/key.pem" in problems(site, *config)["10.77.0.11"]


def test_every_bad_host_is_named_in_one_run(hosts):
    site = hosts(5)
    site.lab.cut(1)
    os.kill(int((site.lab.folder / "node2.pid").read_text()), signal.SIGSTOP)
    site.lab.path(3, site.lab.private / ".bashrc").write_text("read -r -p 'Update now? '\n")
    found = problems(site, *site.config([0, 1, 2, 3, 4, "nowhere.invalid"]))
    assert list(found) == ["10.77.0.11", "10.77.0.12", "10.77.0.13", "nowhere.invalid"]
    assert "Correct the name" in found.pop("nowhere.invalid")
    for host, problem in found.items():
        assert problem.startswith("cannot log in as root: ")
        assert problem.endswith(f"Check that the host is up, and that `ssh root@{host}` works")


@pytest.mark.parametrize("command", [["--", "trainer"], ["trainer --fast"]])
def test_a_program_that_one_host_lacks(hosts, command):
    site = hosts(3)
    for host in (0, 2):
        shutil.copy("/bin/true", site.lab.path(host, site.lab.private / "trainer"))
    found = problems(site, *site.config([0, 1, 2]), "-x", f"PATH={site.lab.private}:{site.path}", *command)
    assert list(found) == ["10.77.0.11"]
    assert found["10.77.0.11"].startswith("the program trainer is not on the PATH")


def test_hosts_without_poseidon_or_the_folder_or_with_other_versions(hosts):
    """The other versions are doubles, which only say their number, or refuse the arguments."""
    site = hosts(6)
    others = [folder for folder in os.get_exec_path() if shutil.which("psd_run", path=folder)]
    for program in {os.path.realpath(f"{folder}/psd_run") for folder in others}:
        site.lab.run(1, "mount", "--bind", "/dev/null", program)
    site.lab.run(1, "mount", "-t", "tmpfs", "tmpfs", site.programs)
    site.lab.run(2, "mount", "-t", "tmpfs", "tmpfs", site.folder.parent)
    replace_on_host(site, 3, site.programs / "psd_run", """echo '@poseidon {"version": "0.0.1"}'""")
    (site.folder / "double").unlink()
    replace_on_host(site, 5, site.programs / "psd_run", "echo unknown argument >&2; exit 2")
    (site.folder / "double").unlink()
    replace_on_host(site, 4, site.programs / "ps_server", "echo Open MPI 3.1.6")
    site.lab.run(4, "mount", "--bind", site.folder / "double", shutil.which("mpirun"))
    found = list(problems(site, *site.config([0, 1, 2, 3, 4, 5])).values())
    assert f"install it in {site.programs}" in found[0]
    assert found[1].startswith(f"cannot enter the launcher's folder {site.folder}")
    assert found[1].endswith("or pass --ship")
    assert found[2].startswith("has Poseidon 0.0.1, but the launcher has ")
    assert found[3].startswith("has Open MPI 3.1.6, but the launcher has ")
    assert found[4].endswith("unknown argument; install the same version on every host")


def test_a_daemon_that_does_not_start_ends_the_job_at_once(hosts):
    site = hosts(2)
    daemon = shutil.which("prted", path=site.path) or shutil.which("orted", path=site.path)
    replace_on_host(site, 1, daemon, "echo a library is missing >&2; exit 127")
    job = site.start(*site.config([0, 1], timeout=3600), "--", "scenario", "until_stopped")
    assert job.status == 1, job
    assert job.last_line == "psd_run: error: mpirun could not start its daemon on 10.77.0.11", job
    assert "| a library is missing" in job.stderr, job
    job.assert_nothing_survives()


def test_hosts_that_reach_the_launcher_but_not_each_other(hosts):
    site = hosts(3)
    site.lab.run(1, "ip", "route", "add", "unreachable", site.lab.addresses[2])
    found = problems(site, *site.config([0, 1, 2]))
    assert list(found) == ["10.77.0.11"]
    assert found["10.77.0.11"].startswith("cannot reach node2 at 10.77.0.12")


def test_a_network_that_a_host_is_not_on(hosts):
    site = hosts(2)
    site.lab.add_network(0, "fast", "10.88.0.1/24")
    assert problems(site, *site.config([0, 1], network="fast")) == {
        "10.77.0.11": "has no address on fast ('network'); it has eth0/10.77.0.11/24"
    }


def test_two_hosts_with_one_name(hosts):
    site = hosts(3)
    site.lab.run(2, "hostname", "node1")
    assert problems(site, *site.config([0, 1, 2]))["10.77.0.12"].startswith("has the same hostname as 10.77.0.11")
    site.lab.run(0, "hostname", "node1")
    assert "has the same hostname as the launcher's host" in site.refusal(*site.config(["node0", "node1"]))
    site.lab.run(0, "hostname", "node1.example.test")
    assert "Open MPI would take that name for this one" in problems(site, *site.config(["node0", "node1"]))["node1"]
