"""One run at a time for each source and destination. The kernel drops the lock of a run that dies."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from psync.errors import Exit, PsyncError
from psync.state.folder import state_folder


@contextlib.contextmanager
def run_lock(key: str) -> Iterator[None]:
    folder = state_folder()
    path = folder and folder / f"{key}.lock"
    fd = None
    with contextlib.suppress(OSError):  # a full or odd file system must not stop a backup
        while path and fd is None:
            fd = _take(str(path))
    try:
        yield
    finally:
        if path and fd is not None:
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(fd)


def _take(path: str) -> int | None:
    """None if the last holder removed the file meanwhile."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", errors="replace") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = file.read(200).strip() or "just started"
            raise PsyncError(
                Exit.BUSY, f"another run with this source and destination is still going ({holder}); wait, or stop it"
            ) from None
        if not os.fstat(file.fileno()).st_nlink:
            return None
        with contextlib.suppress(OSError):
            os.ftruncate(file.fileno(), 0)
            os.write(file.fileno(), f"process {os.getpid()}, since {time.strftime('%Y-%m-%d %H:%M:%S')}".encode())
        return os.dup(file.fileno())
