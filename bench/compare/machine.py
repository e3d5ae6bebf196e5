"""The hardware and the versions behind a set of figures."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from measure import ROOT


def describe() -> dict[str, str]:
    cpu = dict(re.findall(r"^\s*([^:\n]+):\s+(.*)$", output_of("lscpu"), re.MULTILINE))
    processor = f"{cpu.get('Model name', platform.machine())}, {len(os.sched_getaffinity(0))} CPUs"
    if hypervisor := cpu.get("Hypervisor vendor"):
        processor += f" of a {hypervisor} guest"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    commit = output_of("git", "describe", "--always", "--dirty") or "unknown"
    compiler = " ".join(output_of("rustc", "--version").split()[:2])
    return {
        "Processor": processor,
        "Memory": f"{memory / 2**30:.0f} GiB, transparent huge pages `{huge_page_mode()}`",
        "Kernel": f"Linux {platform.release()}",
        "kvferry": f"commit `{commit}`, {compiler}",
        "NIXL": package("nixl-cu12"),
        "Mooncake": package("mooncake-transfer-engine-non-cuda"),
        "ZeroMQ": package("pyzmq"),
        "Python": platform.python_version(),
    }


def package(name: str) -> str:
    return f"`{name}` {version(name)}"


def huge_page_mode() -> str:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    chosen = re.search(r"\[(\w+)\]", setting.read_text()) if setting.exists() else None
    return chosen[1] if chosen else "never"


def output_of(*command: str) -> str:
    """Empty if the command is missing."""
    environment = {**os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        return ""
    return done.stdout.strip()
