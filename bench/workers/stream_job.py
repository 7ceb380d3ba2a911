"""Worker 1 sends the chief some bytes again and again, over one TCP connection. The chief prints each time as JSON."""

import json
import os
import socket
import sys
import time

PATIENCE_S = 60


def main() -> None:
    size_bytes, repeats = int(sys.argv[1]), int(sys.argv[2])
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    data = bytearray(size_bytes)
    if os.environ["RANK"] == "1":
        with connect(address) as connection:
            for _ in range(repeats):
                connection.sendall(data)
        return
    with socket.create_server(address) as server, server.accept()[0] as connection:
        ms = []
        for _ in range(repeats):
            start = time.perf_counter()
            if connection.recv_into(data, size_bytes, socket.MSG_WAITALL) < size_bytes:
                raise SystemExit("the stream has ended early")
            ms.append(1e3 * (time.perf_counter() - start))
    print(json.dumps({"ms": ms}))


def connect(address: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


if __name__ == "__main__":
    main()
