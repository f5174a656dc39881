"""One run at a time for each source and destination. The kernel drops the lock of a run that dies.

The file stays until a run finishes, which tells the next one that there may be changes that were never flushed.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from psync.errors import Exit, PsyncError
from psync.state.folder import stale_files, state_folder


@dataclass
class Held:
    after_unfinished: bool = False  # the last run of this command did not get to its end


@contextlib.contextmanager
def run_lock(key: str) -> Iterator[Held]:
    folder, held = state_folder(), Held()
    path = folder and folder / f"{key}.lock"
    fd = None
    with contextlib.suppress(OSError):  # a full or odd file system must not stop a backup
        while path and fd is None:
            fd = _take(path, held)
    try:
        yield held
        if path and fd is not None:
            with contextlib.suppress(OSError):
                path.unlink()
            _remove_forgotten(path.parent)
    finally:
        if fd is not None:
            os.close(fd)


def _take(path: Path, held: Held) -> int | None:
    """None if the last holder removed the file meanwhile."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", errors="replace") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = file.read(200).strip() or "just started"
            raise PsyncError(
                Exit.BUSY, f"another run with this source and destination is still going ({holder}); wait, or stop it"
            ) from None
        info = os.fstat(file.fileno())
        if not info.st_nlink:
            return None
        held.after_unfinished = info.st_size > 0
        with contextlib.suppress(OSError):
            holder = f"process {os.getpid()}, since {time.strftime('%Y-%m-%d %H:%M:%S')}"
            os.ftruncate(file.fileno(), os.write(file.fileno(), holder.encode()))
        return os.dup(file.fileno())


def _remove_forgotten(folder: Path) -> None:
    for path in stale_files(folder, "*.lock"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
