"""Markdown tables, and the marked regions of the performance page that hold them."""

import re
from collections.abc import Iterable, Sequence

import cases
from cases import KVFERRY_FLAGS, LABELS, SHAPES, THROUGHPUT
from results import Results, Spread, figure

REGIONS = ("setup", "throughput", "latency", "notice", "late-write", "rdma")
HOST_SUBJECTS = cases.OVER_TCP + cases.SAME_HOST
SHAPE_LABELS = [SHAPES[shape].label for shape in THROUGHPUT]
ABSENT = "–"


def render(results: Results) -> dict[str, str]:
    """The text of each region that has figures."""
    parts = {
        "setup": [table(["Part", "Version"], results.setup.items(), numeric=False)],
        "throughput": throughput(results, HOST_SUBJECTS, "GB/s", 1),
        "latency": times(results, HOST_SUBJECTS, "one", "One 4 KiB block", cases.LATENCY_TARGET),
        "notice": times(results, cases.NOTICE, "notice", "Failure notice", cases.NOTICE_TARGET),
        "late-write": late_write(results),
        "rdma": throughput(results, cases.IN_GUEST, "MB/s", 1000) + guest(results),
    }
    return {name: "\n\n".join(filter(None, part)) for name, part in parts.items() if any(part)}


def fill(page: str, regions: dict[str, str]) -> str:
    """Replaces what lies between the markers of each region, and nothing else."""
    for name, text in regions.items():
        begin, end = f"<!-- compare:{name} -->", f"<!-- /compare:{name} -->"
        found = re.search(f"{begin}.*?{end}", page, re.DOTALL)
        if not found:
            raise ValueError(f"the performance page lacks the markers {begin} and {end}")
        page = f"{page[: found.start()]}{begin}\n\n{text}\n\n{end}{page[found.end() :]}"
    return page


def throughput(results: Results, subjects: Sequence[str], unit: str, scale: int) -> list[str]:
    def row(subject: str) -> list[str]:
        spreads = (results.spread(subject, shape, "gb_per_s") for shape in THROUGHPUT)
        return [LABELS[subject], *(cell(spread, scale) for spread in spreads)]

    def ratios(ours: str, theirs: str) -> list[str]:
        targets = zip(THROUGHPUT, cases.THROUGHPUT_TARGETS[ours, theirs], strict=True)
        cells = (ratio(results, ours, theirs, shape, "gb_per_s", least) for shape, least in targets)
        return [f"{LABELS[ours]} / {LABELS[theirs]}", *cells]

    pairs = [pair for pair in cases.THROUGHPUT_TARGETS if pair[0] in subjects]
    return [
        table([f"Throughput, {unit}", *SHAPE_LABELS], map(row, subjects)),
        caption(results, subjects, THROUGHPUT),
        table(["Ratio (target)", *SHAPE_LABELS], (ratios(*pair) for pair in pairs)),
    ]


def guest(results: Results) -> list[str]:
    reports = [report for shape in THROUGHPUT for report in results.of("ib_read_bw", shape)]
    line = "Soft-RoCE on Linux {kernel} in an emulated guest, MTU {mtu}, perftest {version}."
    return [line.format_map(report) for report in reports[:1]]


def times(
    results: Results, subjects: Sequence[str], workload: str, title: str, target: tuple[str, float]
) -> list[str]:
    def row(subject: str) -> list[str]:
        spreads = (results.spread(subject, workload, key) for key in ("p50_us", "p99_us"))
        return [LABELS[subject], *map(cell, spreads)]

    theirs, most = target
    outcome = ratio(results, "tcp", theirs, workload, "p50_us", most)
    return [
        table([f"{title}, µs", "p50", "p99"], map(row, subjects)),
        caption(results, subjects, [workload]),
        table(["Ratio (target)", "p50"], [[f"{LABELS['tcp']} / {LABELS[theirs]}", outcome]]),
    ]


def late_write(results: Results) -> list[str]:
    def row(subject: str) -> list[str]:
        reports = results.of(subject, "late")
        late = results.spread(subject, "late", "late_bytes")
        if not late:
            return [LABELS[subject], ABSENT]
        if subject in KVFERRY_FLAGS:
            transfers = sum(report["aborted_in_flight"] for report in reports)
            successes = sum(report["wrong_successes"] for report in reports)
        else:
            transfers, successes = len(reports), sum(report["succeeded"] for report in reports)
        return [LABELS[subject], f"{transfers:,}", cell(late, 2**-20), f"{successes:,}"]

    heading = ["Sender frozen, blocks reused", "Transfers, all rounds"]
    heading += ["MiB written late, a round", "Reported as successes"]
    return [
        table(heading, map(row, cases.LATE_WRITE)),
        caption(results, cases.LATE_WRITE, ["late"]),
    ]


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], numeric: bool = True) -> str:
    """Leaves out the rows without a figure, and is empty if none has one."""
    filled = [row for row in rows if any(text != ABSENT for text in row[1:])]
    rule = ["---", *(["---:" if numeric else "---"] * (len(heading) - 1))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *filled]) if filled else ""


def caption(results: Results, subjects: Sequence[str], workloads: Sequence[str]) -> str:
    rounds = max(len(results.of(subject, name)) for subject in subjects for name in workloads)
    return f"Medians of {rounds} rounds, with the least and the most." if rounds > 1 else ""


def cell(spread: Spread | None, scale: float = 1) -> str:
    if not spread:
        return ABSENT
    median, least, most = (figure(value * scale) for value in spread)
    return median if least == most else f"{median} ({least}–{most})"


def ratio(results: Results, ours: str, theirs: str, workload: str, key: str, target: float) -> str:
    """A ratio of medians. The target is a floor for a rate, and a cap for a time."""
    above, below = (results.spread(subject, workload, key) for subject in (ours, theirs))
    if not (above and below):
        return ABSENT
    value = above.median / below.median
    sign, is_met = ("≥", value >= target) if key == "gb_per_s" else ("≤", value <= target)
    return f"{value:.2f} ({sign} {target:g}{'' if is_met else ', **missed**'})"
