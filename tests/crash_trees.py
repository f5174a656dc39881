"""Random trees for the crash test: held in memory, written out, and read back."""

import os
import stat
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

_LARGE = 4 << 20  # past this size a file travels in spans


@dataclass(frozen=True, repr=False)
class Node:
    kind: int
    data: bytes = b""  # a file's content, or a symlink's target
    mode: int = 0  # of a file, as is the time
    mtime: int = 0

    def is_version(self, other):
        """A change of mode alone is made in place, so only content and time go together."""
        return (self.kind, self.data, self.mtime) == (other.kind, other.data, other.mtime)


FOLDER = Node(stat.S_IFDIR)


def _file(rng, data):
    return Node(stat.S_IFREG, data, rng.choice([0o644, 0o600, 0o444, 0o755]), rng.randrange(10**18, 2 * 10**18))


def _small(rng):
    size = rng.choice([0, rng.randrange(100), rng.randrange(5000), rng.randrange(200_000)])
    return _file(rng, rng.randbytes(size) if rng.random() < 0.7 else rng.randbytes(size // 2).hex().encode())


def _large(rng):
    hole = bytes(rng.choice([0, 1 << 19]))
    return _file(rng, rng.randbytes(_LARGE + rng.randrange(1, 1 << 20) - len(hole)) + hole)


def _grow(rng, tree, count, prefix):
    for number in range(count):
        path = rng.choice([PurePath(), *(path for path, node in tree.items() if node is FOLDER)]) / f"{prefix}{number}"
        link = Node(stat.S_IFLNK, b"../" * len(path.parts) + b"outside")
        tree[path] = rng.choices([FOLDER, link, _small(rng)], [2, 1, 9])[0]


def pair(rng, new_large_files):
    """What the destination holds, and what the source does."""
    old, new = {}, {}
    _grow(rng, old, rng.randrange(20, 40), "a")
    for path, node in old.items():
        if path.parent.name and new.get(path.parent) is not FOLDER:
            continue
        fate = rng.choices(["same", "gone", "other kind", "edited"], [8 if node is FOLDER else 2, 2, 1, 4])[0]
        if fate == "other kind":
            new[path] = _small(rng) if node is FOLDER else FOLDER
        elif fate == "edited" and node.kind == stat.S_IFREG:
            new[path] = rng.choice([_small(rng), _file(rng, rng.randbytes(len(node.data))), replace(node, mode=0o640)])
        elif fate != "gone":
            new[path] = node
    _grow(rng, new, rng.randrange(10, 25), "b")
    new.update({PurePath(f"new{number}.large"): _large(rng) for number in range(new_large_files)})
    before = old[PurePath("edited.large")] = _large(rng)
    at = rng.randrange(_LARGE)
    edited = before.data[:at] + rng.randbytes(rng.choice([10, 1 << 20])) + before.data[at + rng.choice([0, 10]) :]
    new[PurePath("edited.large")] = _file(rng, edited)
    old[PurePath("excluded.keep")] = _small(rng)
    return old, new


def doomed(old, new, deletes):
    """The paths that a sync is to delete."""

    def is_displaced(path):
        return any(above in new and new[above] is not FOLDER for above in path.parents)

    return {path for path in old.keys() - new.keys() if path.suffix != ".keep" and (deletes or is_displaced(path))}


def write(tree, root):
    root.mkdir()
    for path, node in tree.items():
        if node is FOLDER:
            (root / path).mkdir()
        elif node.kind == stat.S_IFLNK:
            os.symlink(node.data, root / path)
        else:
            (root / path).write_bytes(node.data)
            (root / path).chmod(node.mode)
            os.utime(root / path, ns=(0, node.mtime))


def read(root):
    tree = {}
    for folder, folders, others in os.walk(root):
        for path in [Path(folder, name) for name in folders + others]:
            info, node = path.lstat(), FOLDER
            if stat.S_ISLNK(info.st_mode):
                node = Node(stat.S_IFLNK, os.readlink(bytes(path)))
            elif stat.S_ISREG(info.st_mode):
                node = Node(stat.S_IFREG, path.read_bytes(), stat.S_IMODE(info.st_mode), info.st_mtime_ns)
            tree[PurePath(path.relative_to(root))] = node
    return tree


def add_bystanders(folder, old):
    """Where the trees' symlinks lead, holding yesterday's snapshot of a file that is about to change."""
    (folder / "outside").mkdir()
    os.link(folder / "dest/edited.large", folder / "outside/snapshot")
    return {PurePath("snapshot"): old[PurePath("edited.large")]}
