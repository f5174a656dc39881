"""Finding and waiting for the processes of a run, through /proc."""

import contextlib
import time
from pathlib import Path


def descendants(pid):
    family = [pid]
    for parent in family:
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{parent}/task").glob("*/children"):
                family += map(int, children.read_text().split())
    return family[1:]


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def _status(pid):
    """The fields of /proc/PID/stat that follow the name; none if the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
    return [] if fields[:1] == [b"Z"] else fields


def is_alive(pid):
    return bool(_status(pid))


def session(leader):
    pids = [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]
    return [pid for pid in pids if _status(pid)[3:4] == [b"%d" % leader]]


def wait_for(condition, what, patience=60):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result
