"""What is compared: subjects, workloads, and the targets for their ratios."""

from collections.abc import Iterable
from typing import NamedTuple


class Shape(NamedTuple):
    block_bytes: int
    blocks: int
    label: str


class Case(NamedTuple):
    subject: str
    workload: str

    def __str__(self) -> str:
        return f"{self.subject} {self.workload}"


SHAPES = {
    "4k": Shape(4 << 10, 4096, "4 KiB × 4096"),
    "32k": Shape(32 << 10, 2048, "32 KiB × 2048"),
    "2m": Shape(2 << 20, 32, "2 MiB × 32"),
    "one": Shape(4 << 10, 1, "4 KiB × 1"),
}
THROUGHPUT = ("4k", "32k", "2m")

KVFERRY_FLAGS = {
    "tcp": ("--link", "tcp"),
    "local": ("--link", "local"),
    "local-foreign": ("--link", "local", "--foreign"),
    "rdma": ("--link", "rdma"),
}
PEERS = ("nixl-tcp", "nixl-shm", "mooncake-tcp")
CEILINGS = ("raw-tcp", "memcpy")

OVER_TCP = ("tcp", "nixl-tcp", "mooncake-tcp", "raw-tcp")
SAME_HOST = ("local", "local-foreign", "nixl-shm", "memcpy")
IN_GUEST = ("rdma", "ib_read_bw")
NOTICE = ("tcp", "zmq-notify")
LATE_WRITE = ("tcp", "nixl-tcp", "mooncake-tcp", "local", "nixl-shm")

LABELS = {
    "tcp": "kvferry `tcp`",
    "local": "kvferry `local`",
    "local-foreign": "kvferry `local --foreign`",
    "rdma": "kvferry `rdma`",
    "nixl-tcp": "NIXL, TCP",
    "nixl-shm": "NIXL, shared memory",
    "mooncake-tcp": "Mooncake, TCP",
    "raw-tcp": "raw TCP",
    "memcpy": "`memcpy`",
    "ib_read_bw": "`ib_read_bw`",
    "zmq-notify": "ZeroMQ",
}

# The least ratio of throughputs, for each of THROUGHPUT.
THROUGHPUT_TARGETS = {
    ("tcp", "nixl-tcp"): (5, 1.7, 1.4),
    ("tcp", "raw-tcp"): (0.85, 0.9, 0.9),
    ("local", "nixl-shm"): (3, 1.6, 1.25),
    ("local-foreign", "nixl-shm"): (1.5, 1.2, 1.0),
    ("rdma", "ib_read_bw"): (0.9, 0.9, 0.9),
}
# The most that kvferry's median time on `tcp` may be, in times the other's.
LATENCY_TARGET = ("nixl-tcp", 3)
NOTICE_TARGET = ("zmq-notify", 1)

# Subjects that are compared with each other run one after the other.
ALL = (
    *(Case(subject, shape) for shape in SHAPES for subject in OVER_TCP + SAME_HOST),
    *(Case(subject, "notice") for subject in NOTICE),
    *(Case(subject, "late") for subject in LATE_WRITE),
    *(Case(subject, shape) for shape in THROUGHPUT for subject in IN_GUEST),
)
WORKLOADS = (*SHAPES, "notice", "late")


def select(names: Iterable[str], rdma: bool) -> list[Case]:
    """The cases of the named subjects and workloads. Naming none of a kind means all."""
    chosen = set(names)
    if "throughput" in chosen:
        chosen = (chosen - {"throughput"}) | set(THROUGHPUT)
    if unknown := chosen - {*LABELS, *WORKLOADS}:
        raise ValueError(f"--only knows no {', '.join(sorted(unknown))}; --help lists the names")
    subjects = chosen & set(LABELS) or {name for name in LABELS if rdma or name not in IN_GUEST}
    workloads = chosen & set(WORKLOADS) or set(WORKLOADS)
    cases = [case for case in ALL if case.subject in subjects and case.workload in workloads]
    if not cases:
        raise ValueError("--only names no subject that has one of its workloads")
    return cases


def interleave(cases: list[Case], rounds: int) -> list[Case]:
    """Every other round runs backwards, so that drift favours no subject."""
    return [case for index in range(rounds) for case in (cases[::-1] if index % 2 else cases)]
