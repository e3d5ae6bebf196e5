"""Times failure notices over ZeroMQ PUSH/PULL between two processes, and prints one JSON line.

SGLang tells decode of a failed transfer over such a channel.
"""

import json
import multiprocessing
import struct
import sys
import time
from multiprocessing.connection import Connection

import zmq

WARM_UP, SAMPLES, GAP_SECONDS = 50, 1000, 0.001


def listen(parent: Connection) -> None:
    socket = zmq.Context().socket(zmq.PULL)
    parent.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    delays = []
    for expected in range(WARM_UP + SAMPLES):
        _, request, stamp = socket.recv_multipart()
        delays.append(time.monotonic_ns() - struct.unpack("q", stamp)[0])
        if int(request) != expected:
            sys.exit(f"notice {expected} is missing")
    parent.send(sorted(delays[WARM_UP:]))


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=listen, args=(theirs,), daemon=True).start()
    theirs.close()
    socket = zmq.Context().socket(zmq.PUSH)
    socket.connect(f"tcp://127.0.0.1:{ours.recv()}")
    for request in range(WARM_UP + SAMPLES):
        socket.send_multipart([b"FAILED", b"%d" % request, struct.pack("q", time.monotonic_ns())])
        time.sleep(GAP_SECONDS)
    delays = ours.recv()
    p50, p99 = (delays[SAMPLES * percent // 100] / 1e3 for percent in (50, 99))
    print(json.dumps({"p50_us": p50, "p99_us": p99}))


if __name__ == "__main__":
    main()
