"""bench/results.json: the current figures of each scenario, and what they were measured on."""

import datetime
import json
import os
import platform
import re
import statistics
import subprocess
from pathlib import Path

from .tools import TOOLS

FILE = Path(__file__).with_name("results.json")
VERSION = 1


def load():
    if not FILE.exists():
        return {}
    stored = json.loads(FILE.read_text())
    if stored["version"] != VERSION:
        raise SystemExit(f"bench: {FILE} has format {stored['version']}, not {VERSION}. Remove it.")
    return stored["scenarios"]


def save(name, entry):
    scenarios = load() | {name: entry}
    FILE.write_text(json.dumps({"version": VERSION, "scenarios": scenarios}, indent=1) + "\n")


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().partition("-")[0]
    return f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), {memory:.0f} GiB, Linux {kernel}"


def entry(figures, tools):
    programs = {TOOLS[name].program: TOOLS[name] for name in tools}
    ssh = subprocess.run(["ssh", "-V"], capture_output=True, text=True).stderr.split()[0]
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(),
        "versions": {name: tool.version() for name, tool in programs.items()} | {"ssh": ssh},
        "figures": figures,
    }


def median(runs, figure):
    """None unless every run ended in a correct copy."""
    if runs and all(run["status"] == "ok" for run in runs):
        return statistics.median(run[figure] for run in runs)
    return None
