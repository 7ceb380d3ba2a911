"""Bad input gets its cause, and nothing is started."""

import json

import pytest

CLEAN = '{\n  "worker_nodes": ["a.invalid", "b.invalid"],\n  "server_nodes": ["a.invalid"]\n}\n'


def hostfile(site, name, text):
    (site.folder / name).write_bytes(text.encode())
    return site.run("-c", name, "--dry-run").stdout.split("\n# command\n")[0].splitlines()[1:]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("c.json", "// Ours\n" + CLEAN.replace('"b.invalid"]', '" b.invalid\\t" /* new */]')),
        ("c.toml", '\ufeff# Ours\r\nworker_nodes = [" a.invalid", "b.invalid",]\r\nserver_nodes = ["a.invalid"]'),
    ],
)
def test_a_file_as_people_save_it(here, name, text):
    assert hostfile(here, name, text) == ["a.invalid", "b.invalid", "a.invalid"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_hostfile_as_people_save_it(here, end):
    (here.folder / "hosts").write_bytes(end.join(["\ufeffa.invalid slots=2", "# Ours", "b.invalid"]).encode())
    lines = here.run("--hostfile", "hosts", "--dry-run").stdout.split("\n# command\n")[0].splitlines()
    assert lines[1:] == ["a.invalid", "a.invalid", "b.invalid"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (CLEAN.replace("b.invalid", "<IP2>"), "c.json:2: worker_nodes: entry 2: expected one host name"),
        (CLEAN.replace("b.invalid", "-oProxyCommand=x"), "c.json:2: worker_nodes: entry 2: expected one host name"),
        (CLEAN.replace("b.invalid", "b slots=9"), "c.json:2: worker_nodes: entry 2: expected one host name"),
        (CLEAN.replace("server_nodes", "servers_nodes"), 'c.json:3: unknown setting "servers_nodes"; did you mean'),
        (CLEAN.replace("server_nodes", "remarks"), 'unknown setting "remarks"; `psd_run -h` lists the settings'),
        (CLEAN.replace("{", '{"username": "-oX",'), "c.json:1: username: "),
        (CLEAN.replace("{", '{"network": "10.0.0.0/33",'), "c.json:1: network: "),
        (CLEAN.replace("{", '{"ssh_port": 65536,'), "c.json:1: ssh_port: "),
        (CLEAN.replace("{", '{"servers": 2,'), "c.json: the job has 2 workers and 1 server, but 'servers' says"),
        (CLEAN.replace("],", "]"), "c.json:3:"),
        ('{"server_nodes": ["a.invalid"]}', "c.json: no host is named in 'worker_nodes'"),
        ('{"worker_nodes": ["a.invalid"], "scheme": "ps"}', "c.json: scheme ps needs a server"),
        ('{"worker_nodes": ' + "[" * 100_000, "settings have no sections and no nesting"),
        (" " * (5 << 20), "4 MiB"),
        (json.dumps({"worker_nodes": ["a.invalid"] * 16385}), "come to 16385 ranks, over the limit of 16384"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_config(here, text, error):
    (here.folder / "c.json").write_text(text)
    assert error in here.refusal("-c", "c.json")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "Give the hosts in a file with -c, or run on this one with -n COUNT"),
        (["-c", "none.json"], "none.json"),
        (["-n", "0"], "must be a whole number from 1 to 16384"),
        (["-n", "2", "python", "train.py"], 'unknown argument "train.py". Put the workers\' command after --'),
        (["-n", "2", "--"], "there is no command after --"),
        (["-n", "2", "true", "--", "true"], "there are two commands"),
        (["-n", "2", "--", "./none.py"], "the program ./none.py is missing, or may not be run"),
        (["-n", "2", "-x", "NOT_SET"], "-x NOT_SET: there is no such variable"),
        (["-n", "2", "--mpirun_args", "-np 3"], "-np places ranks"),
        (["-n", "2", "--mpirun_args", "-x 'A=b"], "has an open quote"),
        (["-n", "2", "-o", "/dev/null/logs"], "cannot make the folder"),
        (["--status"], "no job of yours is running"),
    ],
)
def test_a_bad_command_line(here, arguments, error):
    assert error in here.refusal(*arguments)


def test_a_file_in_utf_16_and_an_empty_hostfile(here):
    (here.folder / "c.json").write_text(CLEAN, encoding="utf-16")
    assert "c.json: the file is in UTF-16; save it as UTF-8" in here.refusal("-c", "c.json")
    (here.folder / "none").touch()
    assert "none: the hosts file is empty" in here.refusal("--hostfile", "none")


def test_an_option_that_mpirun_does_not_know(here):
    job = here.start("-n", 1, "--mpirun_args=--frobnicate", "--", "true")
    assert job.status == 1
    assert "frobnicate" in job.stderr
