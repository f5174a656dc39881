#!/usr/bin/env python3
"""Compare two trees without trusting the tool that made them. Prints the differences; exit 1 if any.

`ignore` takes mode, owner, mtime, dirtime, nanos, links, xattrs, and top (the top directory's own metadata).
"""

import argparse
import errno
import hashlib
import os
import stat
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import zip_longest
from zlib import crc32

BLOCK = 1 << 18
ZEROS = bytes(BLOCK)


def data_blocks(fd, size):
    """Yield (offset, bytes) for each aligned block that is not all zeros, so a hole equals written zeros."""
    offset = 0
    while offset < size:
        if size > BLOCK:
            try:
                offset = os.lseek(fd, offset, os.SEEK_DATA) // BLOCK * BLOCK
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return
        block = os.pread(fd, min(BLOCK, size - offset), offset)
        if not ZEROS.startswith(block):
            yield offset, block
        offset += BLOCK


def read_blocks(folder, name, size):
    if size:
        fd = os.open(name, os.O_RDONLY, dir_fd=folder)
        try:
            yield from data_blocks(fd, size)
        finally:
            os.close(fd)


def content(folder, name, size):
    digest = hashlib.sha256()
    for offset, block in read_blocks(folder, name, size):
        digest.update(offset.to_bytes(8, "big"))
        digest.update(block)
    return size, digest.hexdigest()[:16]


def metadata(folder, name, info, ignore):
    kind = stat.filemode(info.st_mode)[0]
    fact = {
        "kind": kind,
        "mode": oct(stat.S_IMODE(info.st_mode)),
        "owner": (info.st_uid, info.st_gid),
        "dirtime" if kind == "d" else "mtime": info.st_mtime_ns // (10**9 if "nanos" in ignore else 1),
    }
    if kind == "l":
        fact["target"] = os.readlink(name, dir_fd=folder)
    elif kind in "bc":
        fact["device"] = info.st_rdev
    if "xattrs" not in ignore:
        at = b"/proc/self/fd/%d/%s" % (folder, name)
        keys = os.listxattr(at, follow_symlinks=False)
        fact["xattrs"] = {key: os.getxattr(at, key, follow_symlinks=False) for key in keys}
    for key in ignore:
        fact.pop(key, None)
    return fact


def listing(folder):
    """Map each name in an open folder to whether it is a directory. None stands for a folder that is not there."""
    if folder is None:
        return {}
    with os.scandir(folder) as entries:
        return {os.fsencode(entry.name): entry.is_dir(follow_symlinks=False) for entry in entries}


def walk(*roots):
    """Walk trees in step, by handle, so that paths may be of any length.

    Yields (path, name, folders): for each tree, the open folder that holds the name, or None.
    """

    def children(path, names, parents):
        folders = []
        try:
            for name, parent in zip(names, parents, strict=True):
                folders.append(None if name is None else os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent))
            if path == b".":
                yield path, path, folders, ()
            listings = [listing(folder) for folder in folders]
            for name in sorted(set().union(*listings)):
                kinds = [found.get(name) for found in listings]
                holders = folders
                if None in kinds:
                    holders = [None if kind is None else fd for kind, fd in zip(kinds, folders, strict=True)]
                yield path + b"/" + name, name, holders, kinds
        finally:
            for folder in folders:
                if folder is not None:
                    os.close(folder)

    stack = [children(b".", roots, [None] * len(roots))]
    while stack:
        for path, name, folders, kinds in stack[-1]:
            yield path, name, folders
            if True in kinds:
                stack.append(children(path, [name if kind else None for kind in kinds], folders))
                break
        else:
            stack.pop()


def describe(root, ignore=(), files_only=False):
    """Map each path under root (b"./name"; the top is b".") to the facts that a faithful copy keeps."""
    facts, inodes = {}, {}
    for path, name, (folder,) in walk(root):
        info = os.lstat(name, dir_fd=folder)
        regular = stat.S_ISREG(info.st_mode)
        if (files_only and not regular) or (path == b"." and "top" in ignore):
            continue
        fact = facts[path] = metadata(folder, name, info, ignore)
        if regular and "content" not in ignore:
            fact["content"] = content(folder, name, info.st_size)
        if regular and "links" not in ignore:
            fact["links"] = inodes.setdefault((info.st_dev, info.st_ino), path)
    return facts


def mismatches(name, folders, infos, ignore):
    """Yield how two entries of one name differ. Bytes are compared directly, which is quicker than hashing both."""
    (old, new), (old_info, new_info) = folders, infos
    want, got = metadata(old, name, old_info, ignore), metadata(new, name, new_info, ignore)
    if stat.S_ISREG(old_info.st_mode) and stat.S_ISREG(new_info.st_mode) and "content" not in ignore:
        size = old_info.st_size
        if size != new_info.st_size or (
            size and any(a != b for a, b in zip_longest(read_blocks(old, name, size), read_blocks(new, name, size)))
        ):
            want["content"], got["content"] = content(old, name, size), content(new, name, new_info.st_size)
    if want != got:
        yield from (
            f"{key} is {got.get(key)}, expected {value}" for key, value in want.items() if got.get(key) != value
        )


def compare_share(expected, actual, ignore, files_only, shares, share):
    """Compare one share of the paths. Returns (path, difference) pairs, and the inodes of hard-linked files."""
    found, linked = [], []
    for path, name, folders in walk(expected, actual):
        if crc32(path) % shares != share or (path == b"." and "top" in ignore):
            continue
        infos = [None if folder is None else os.lstat(name, dir_fd=folder) for folder in folders]
        if files_only:
            infos = [info if info and stat.S_ISREG(info.st_mode) else None for info in infos]
        want, got = infos
        if want and got:
            found += [(path, text) for text in mismatches(name, folders, infos, ignore)]
            if (want.st_nlink > 1 or got.st_nlink > 1) and stat.S_ISREG(want.st_mode) and "links" not in ignore:
                linked.append((path, (want.st_dev, want.st_ino), (got.st_dev, got.st_ino)))
        elif want or got:
            found.append((path, "missing" if want else "extra"))
    return found, linked


def differences(expected, actual, ignore=(), files_only=False, jobs=1):
    """List, a line each, how `actual` departs from `expected`. `jobs` processes share the work."""
    compare = partial(compare_share, expected, actual, ignore, files_only, jobs)
    if jobs == 1:
        shares = [compare(0)]
    else:
        with ProcessPoolExecutor(jobs) as pool:
            shares = list(pool.map(compare, range(jobs)))
    found = [pair for pairs, _ in shares for pair in pairs]
    first_wanted, first_got = {}, {}
    for path, wanted_inode, got_inode in sorted(link for _, links in shares for link in links):
        want, got = first_wanted.setdefault(wanted_inode, path), first_got.setdefault(got_inode, path)
        if want != got:
            found.append((path, f"links is {got}, expected {want}"))
    return [f"{path!r}: {text}" for path, text in sorted(found)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ignore", default="", help="facts to leave out, separated by commas")
    parser.add_argument("--files-only", action="store_true", help="compare regular files alone")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("expected")
    parser.add_argument("actual")
    args = parser.parse_args()
    found = differences(args.expected, args.actual, args.ignore.split(","), args.files_only, args.jobs)
    if found:
        print(*found[:20], f"{len(found)} differences", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
