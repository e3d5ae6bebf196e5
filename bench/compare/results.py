"""The reports of all runs, and the machine that they ran on."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cases import Case

Report = dict[str, Any]


class Spread(NamedTuple):
    median: float
    least: float
    most: float


@dataclass
class Results:
    setup: dict[str, str]
    reports: dict[str, list[Report]] = field(default_factory=dict)

    def add(self, case: Case, report: Report) -> None:
        self.reports.setdefault(str(case), []).append(report)

    def of(self, subject: str, workload: str) -> list[Report]:
        return self.reports.get(str(Case(subject, workload)), [])

    def spread(self, subject: str, workload: str, key: str) -> Spread | None:
        values = [float(report[key]) for report in self.of(subject, workload)]
        return Spread(statistics.median(values), min(values), max(values)) if values else None

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"setup": self.setup, "reports": self.reports}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return cls(saved["setup"], saved["reports"])


def figure(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:#.3g}"
