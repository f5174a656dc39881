"""A folder of snapshots. Every step is one rename, flushed, so that a crash leaves nothing that passes for whole.

2026-03-01T023000/                         a snapshot, if it has a marker
latest -> 2026-03-01T023000
.psync-snapshots/2026-03-01T023000.json    its marker, written before the directory takes its name
.psync-unfinished/                         the next snapshot
.psync-scrap-XXXXXXXX/                     a tree that is being cloned or removed
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import time
from typing import NamedTuple

from . import cloning, system, temps
from .handles import Handles, absolute
from .messages import Refusal, Setup

VERSION = 1
LATEST, UNFINISHED = b"latest", b".psync-unfinished"
_MARKERS = b".psync-snapshots"
_OPENED = _MARKERS + b"/opened"  # directories of a snapshot that a clone had to make readable, and their modes
is_name = re.compile(r"\d{4}-\d\d-\d\dT\d{6}(\.\d+)?", re.ASCII).fullmatch
_is_scrap = re.compile(rb"\.psync-scrap-[0-9a-f]{8}").fullmatch
_LOCK_TRIES = 20  # a tenth of a second apart: the agent of a killed run needs a moment to notice


class Marker(NamedTuple):
    name: str
    serial: int  # orders the snapshots, whatever the clock did
    time: str  # when its run began, in ISO 8601 with that machine's offset
    complete: bool
    files: int
    size: int
    errors: int
    failed: list[str]  # the first few paths


class Contents(NamedTuple):
    root: bytes
    exists: bool  # snapshots have been kept here
    unfinished: bool
    markers: list[Marker]  # oldest first
    unreadable: list[str]  # snapshots whose marker is damaged
    later: list[str]  # and those whose marker is from a later release


class Snapshots:
    NEEDS = ("setup",)
    REQUESTS = ("look", "lock", "begin", "publish", "remove")

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._root = b""

    def _at(self, name: bytes | str) -> bytes:
        return os.path.join(self._root, os.fsencode(name))

    def _marker_path(self, name: str) -> bytes:
        if not is_name(name):
            raise Refusal(3, "not the name of a snapshot")
        return self._at(_MARKERS + b"/" + name.encode() + b".json")

    def _is_tree(self, name: bytes | str) -> bool:
        return os.path.isdir(self._at(name)) and not os.path.islink(self._at(name))

    def _marked(self) -> list[str]:
        names = os.listdir(os.fsdecode(self._at(_MARKERS)))
        return sorted(name[:-5] for name in names if name.endswith(".json") and is_name(name[:-5]))

    def look(self, folder: bytes) -> Contents:
        """Changes nothing. The other requests are about this folder."""
        self._root = absolute(os.path.expanduser(folder) if self._setup.remote else folder)
        try:
            names = self._marked()
        except FileNotFoundError:
            return Contents(self._root, False, False, [], [], [])
        found = Contents(self._root, True, self._is_tree(UNFINISHED), [], [], [])
        for name in filter(self._is_tree, names):
            with open(self._marker_path(name), "rb") as file:
                text = file.read()
            try:
                fields = json.loads(text)
                if fields["version"] > VERSION:
                    found.later.append(name)
                    continue
                marker = Marker(name, *(fields[key] for key in Marker._fields[1:]))
                if list(map(type, marker)) != [str, int, str, bool, int, int, int, list]:
                    raise TypeError
                found.markers.append(marker._replace(failed=list(map(str, marker.failed))))
            except (ValueError, KeyError, TypeError):
                found.unreadable.append(name)
        found.markers.sort(key=lambda marker: marker.serial)
        return found

    def lock(self) -> bool:
        """Make the folder if need be, and hold it until this agent ends. False if another run does."""
        parent = os.path.dirname(os.path.normpath(self._root))
        if not (self._setup.writing.mkpath or os.path.isdir(parent)):
            raise Refusal(11, f"{os.fsdecode(parent)} does not exist. Is its disk mounted? --mkpath makes it")
        if os.path.lexists(self._at(LATEST)) and not (
            os.path.isdir(self._at(_MARKERS)) and os.path.islink(self._at(LATEST))
        ):
            raise Refusal(3, f"psync did not make {os.fsdecode(self._at(LATEST))}; move it, or use another folder")
        if not os.path.isdir(self._at(_MARKERS)):
            os.makedirs(self._at(_MARKERS), exist_ok=True)
            with contextlib.suppress(PermissionError):
                _flush(parent)
        fd = os.open(self._at(_MARKERS + b"/lock"), os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(_LOCK_TRIES):
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
                continue
            except OSError:  # a file system without locks still has the job's own lock
                pass
            return True
        os.close(fd)
        return False

    def begin(self, latest: str | None, tops: list[bytes]) -> None:
        """Clear up after a crash, and have an unfinished snapshot: the one that is there, or a clone of `latest`."""
        self._shut_again()
        for name in self._marked():
            if not os.path.lexists(self._at(name)):
                os.unlink(self._marker_path(name))
        for scrap in filter(_is_scrap, os.listdir(self._root)):
            with contextlib.suppress(OSError):  # `remove` has reported it, and it must not stop tonight's backup
                cloning.remove(Handles(self._root), scrap)
        if latest:
            self._point_at(latest)
        if not self._is_tree(UNFINISHED):
            scrap = _new_scrap()
            os.mkdir(self._at(scrap), 0o700 if b"" in tops else 0o777)  # the sync sets the mode of a source's top
            if latest:
                self._clone(latest, scrap)
            os.rename(self._at(scrap), self._at(UNFINISHED))
        cloning.trim(self._at(UNFINISHED), tops)

    def _clone(self, name: str, scrap: bytes) -> None:
        def note(path: bytes, mode: int) -> None:
            _write(self._at(_OPENED), b"%o %s\0" % (mode, os.path.join(name.encode(), path).rstrip(b"/")), "ab")

        try:
            cloning.clone(self._at(name), self._at(scrap), note)
        finally:
            self._shut_again()

    def _shut_again(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._at(_OPENED), "rb") as file:
            tree = Handles(self._root)
            for record in reversed(file.read().split(b"\0")[:-1]):
                mode, _, path = record.partition(b" ")
                with contextlib.suppress(OSError, ValueError):  # under one that is shut already, so is this
                    cloning.set_mode(tree, path, int(mode, 8))
            tree.close()
            system.flush_whole(file.fileno())
            os.unlink(self._at(_OPENED))

    def publish(self, marker: Marker, littered: list[bytes]) -> str:
        """Give the unfinished snapshot its name, which is returned. `littered` may hold temporary files."""
        name, count = marker.name, 1
        while os.path.lexists(self._at(name)):
            count += 1
            name = f"{marker.name}.{count}"
        cloning.drop_temps(self._at(UNFINISHED), littered)
        fields = {"version": VERSION, **marker._replace(name=name)._asdict()}
        _write(self._marker_path(name), json.dumps(fields).encode() + b"\n", "wb")
        if self._setup.writing.fsync:  # the sync has flushed only what it changed, not the clone
            _flush(self._root, whole=True)
        os.rename(self._at(UNFINISHED), self._at(name))
        _flush(self._root)
        self._point_at(name)
        return name

    def _point_at(self, name: str) -> None:
        self._marker_path(name)
        temp = self._at(_MARKERS + b"/next")
        with contextlib.suppress(OSError):
            if os.readlink(self._at(LATEST)) == name.encode():
                return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temp)
        os.symlink(name, temp)
        os.rename(temp, self._at(LATEST))
        _flush(self._root)

    def remove(self, name: str) -> None:
        marker, scrap = self._marker_path(name), _new_scrap()
        os.stat(marker)  # without one, the directory is not ours
        os.rename(self._at(name), self._at(scrap))
        _flush(self._root)
        os.unlink(marker)
        cloning.remove(Handles(self._root), scrap)


def _new_scrap() -> bytes:
    return b".psync-scrap-" + temps.new_token().encode()


def _write(path: bytes, data: bytes, mode: str) -> None:
    """Only for its owner, since it names files that others may not be able to list."""
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        system.flush_file(file.fileno())
    _flush(os.path.dirname(path))


def _flush(directory: bytes, whole: bool = False) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if whole:
            system.flush_whole(fd)
        system.flush_file(fd)
    finally:
        os.close(fd)
