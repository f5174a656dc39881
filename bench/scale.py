"""How psync's time, memory and coordinator's share of the processor grow with the number of files."""

import contextlib
import re
from dataclasses import asdict
from pathlib import Path

from .datasets import call, empty_files, scratch
from .hosts import Lab, Link
from .measure import TICKS, check, fingerprint, timed
from .tools import TOOLS

# name: (files, files per directory)
SIZES = {"100k": (100_000, 100), "1m": (1_000_000, 100), "5m": (5_000_000, 100), "flat-1m": (1_000_000, 1_000_000)}
BYTES_PER_FILE = 1100  # the kernel's inode and name for an empty file on tmpfs


class Processes:
    """Samples every process on both hosts."""

    def __init__(self, lab):
        self.lab, self.cpu, self.peak_kib, self.top = lab, {}, 0, None

    def sample(self, top, _):
        self.top = top
        for pid in {top, *self.lab.pids(self.lab.near_pid, self.lab.far_pid)}:
            with contextlib.suppress(OSError):
                user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
                self.cpu[pid] = (int(user) + int(system)) / TICKS
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    self.peak_kib = max(self.peak_kib, int(peak[1]))

    def figures(self):
        return {
            "peak_mb": round(self.peak_kib * 1024 / 1e6),
            "coordinator_cpu": self.cpu[self.top],
            "cpu": round(sum(self.cpu.values()), 2),
        }


@contextlib.contextmanager
def roomy_tmpfs():
    """/dev/shm allows one inode per 8 KiB of memory, which is too few."""
    with scratch() as folder:
        call("mount", "-t", "tmpfs", "-o", "nr_inodes=0", "psync-bench", folder)
        try:
            yield folder
        finally:
            call("umount", "--lazy", folder)


def one_pass(lab, command, limit):
    processes = Processes(lab)
    return asdict(timed(lab, command, limit, processes.sample, interval=0.1)) | processes.figures()


def measure(files, per_folder, limit):
    psync = TOOLS["psync"]
    with roomy_tmpfs() as folder, Lab(Link()) as lab:
        source, target = folder / "source", folder / "target"
        empty_files(source, files, per_folder)
        command = psync.command(source, target, "push")
        first = one_pass(lab, command, limit)
        if first["status"] == "ok":
            first["status"] = check(psync, source, target)
        if first["status"] != "ok":
            return {"first copy": first}
        before = fingerprint(target)
        again = one_pass(lab, command, limit)
        if again["status"] == "ok" and fingerprint(target) != before:
            again["status"] = "wrote to an unchanged copy"
        return {"first copy": first, "unchanged": again}


def scale(sizes, limit):
    results = {}
    for name in sizes:
        files, per_folder = SIZES[name]
        needed = 2 * files * BYTES_PER_FILE + (2 << 30)
        if needed > int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024:
            print(f"scale {name}: skipped, as it needs {needed / 1e9:.0f} GB of free memory. Empty RACE_DATA.")
            continue
        results[name] = {"files": files, "per_folder": per_folder, "passes": measure(files, per_folder, limit)}
        print(f"scale {name}: {results[name]['passes']}")
    return results
