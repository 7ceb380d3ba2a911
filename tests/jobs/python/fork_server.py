"""Imports a framework once, and forks a job's workers from it. Importing it in each would take longer than the tests.

fork_server.py serve SOCKET MODULE...     until its standard input ends
fork_server.py run SOCKET ARGUMENT...     a rank's command: pytest, in a fork that has this process's surroundings
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys


def run(connection, path, arguments):
    connection.connect(path)
    socket.send_fds(connection, [json.dumps([dict(os.environ), os.getcwd(), arguments]).encode()], [0, 1, 2])  # noqa: PTH109
    return int(connection.recv(16) or 1)


def wait_for_a_rank(listener, path, modules):
    """Returns only in a fork, with the connection to the rank."""
    gc.disable()  # It would walk the framework again and again. The tests' conftest.py turns it on.
    for module in modules:
        importlib.import_module(module)
    listener.bind(path)
    listener.listen()
    print("ready", flush=True)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                return connection.dup()
    sys.stdout.flush()
    os._exit(0)


def become_the_rank(connection):
    """Returns pytest's arguments in another fork. This one reports its end, and ends it with the rank's own process."""
    request, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
    if worker := os.fork():
        if connection in select.select([connection, os.pidfd_open(worker)], [], [])[0]:
            os.kill(worker, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        connection.send(b"%d" % (status % 256))
        os._exit(0)
    environment, folder, arguments = json.loads(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


if __name__ == "__main__":
    command, path, *rest = sys.argv[1:]
    own = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if command == "run":
        sys.exit(run(own, path, rest))
    arguments = become_the_rank(wait_for_a_rank(own, path, ["pytest", *rest]))
    sys.exit(sys.modules["pytest"].main(arguments))
