"""Reading and setting what an entry has besides its content: owner, mode, extended attributes, ACLs and time."""

from __future__ import annotations

import errno
import os
import stat
import struct
import time

from .entries import LEAVE, PERMISSIONS, UMASKED, Entry
from .filters import Filter
from .messages import UNSUPPORTED, Setup

ACCESS_ACL, DEFAULT_ACL = ACLS = b"system.posix_acl_access", b"system.posix_acl_default"
ACL_USER, ACL_GROUP = 2, 8
ACL_ENTRY = struct.Struct("<HHI")  # tag, permissions, id; after a four-byte version


def acl_entries(acl: bytes) -> list[tuple[int, int, int]]:
    return list(ACL_ENTRY.iter_unpack(acl[4 : len(acl) - (len(acl) - 4) % ACL_ENTRY.size]))


def _path(directory: int, name: bytes) -> bytes:
    """The xattr calls take no directory handle."""
    return b"/proc/self/fd/%d/%s" % (directory, name)


class Attributes:
    """One end's way of keeping metadata. An entry is given as a directory handle and a name, or as an open file."""

    def __init__(self, setup: Setup) -> None:
        self.privileged = os.geteuid() == 0
        self.detailed = setup.acls or setup.xattrs  # whether `describe` adds anything to lstat
        self._setup = setup
        self._filter = Filter(setup.reading.rules)
        writing = setup.writing
        self._times = {stat.S_IFDIR: writing.dir_times, stat.S_IFLNK: writing.link_times}

    def _keeps(self, name: bytes) -> bool:
        if name in ACLS:
            return self._setup.acls
        if not self._setup.xattrs or name.startswith((b"system.", b"user.rsync.%")):
            return False
        return (self.privileged or name.startswith(b"user.")) and not self._filter.skips_xattr(name)

    def _xattrs(self, path: bytes | int, follow: bool) -> list[tuple[bytes, bytes]]:
        try:
            names = sorted(map(os.fsencode, os.listxattr(path, follow_symlinks=follow)))
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return []
        return [(name, os.getxattr(path, name, follow_symlinks=follow)) for name in names if self._keeps(name)]

    def describe(self, directory: int, entry: Entry, follow: bool = False) -> Entry:
        """An entry from lstat, with the rest of what the flags keep."""
        xattrs = self._xattrs(_path(directory, entry.name), follow)
        return entry._replace(extra=entry.extra._replace(xattrs=xattrs)) if xattrs else entry

    def make_special(self, directory: int, name: bytes, entry: Entry) -> None:
        """Make a symlink, device, FIFO or socket."""
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.extra.target or b"", name, dir_fd=directory)
        else:
            device = os.makedev(*divmod(entry.extra.device, 1 << 32))
            os.mknod(name, stat.S_IFMT(entry.mode) | creation_mode(entry), device, dir_fd=directory)

    def apply(self, fd: int, entry: Entry, owned: bool = False) -> None:
        """Owner first, since a new owner clears set-id bits and file capabilities. `owned`: it is already right.

        An OSError with errno UNSUPPORTED comes last: everything else was set.
        """
        if not owned and (entry.uid != LEAVE or entry.gid != LEAVE):
            os.fchown(fd, entry.uid, entry.gid)
        refused = self.detailed and self._set_xattrs(fd, True, entry)
        if not entry.mode & UMASKED:
            os.fchmod(fd, entry.mode & PERMISSIONS)
        elif entry.mode & 0o600 != 0o600:
            os.fchmod(fd, _narrowed(os.fstat(fd).st_mode, entry))
        if self._setup.writing.times:
            os.utime(fd, ns=(time.time_ns(), entry.mtime))
        if refused:
            raise refused

    def apply_at(self, directory: int, name: bytes, entry: Entry) -> None:
        """The same by name, never through a symlink, and only what differs."""
        info = os.lstat(name, dir_fd=directory)
        if stat.S_IFMT(info.st_mode) != stat.S_IFMT(entry.mode):
            raise OSError(errno.EEXIST, "something else has taken its place")
        mode = _narrowed(info.st_mode, entry) if entry.mode & UMASKED else entry.mode & PERMISSIONS
        if entry.uid not in (LEAVE, info.st_uid) or entry.gid not in (LEAVE, info.st_gid):
            os.chown(name, entry.uid, entry.gid, dir_fd=directory, follow_symlinks=False)
            info = os.lstat(name, dir_fd=directory)
        if self.detailed and not self.privileged and not info.st_mode & stat.S_IWUSR:
            change_mode(directory, name, info.st_mode & PERMISSIONS | stat.S_IWUSR)  # user attributes need it
        refused = self.detailed and self._set_xattrs(_path(directory, name), False, entry)
        timed = self._setup.writing.times and self._times.get(stat.S_IFMT(entry.mode), True)
        if timed and info.st_mtime_ns != entry.mtime:
            os.utime(name, ns=(info.st_atime_ns, entry.mtime), dir_fd=directory, follow_symlinks=False)
        if self.detailed:
            info = os.lstat(name, dir_fd=directory)
        if mode != info.st_mode & PERMISSIONS and not stat.S_ISLNK(entry.mode):
            change_mode(directory, name, mode)
        if refused:
            raise refused

    def _set_xattrs(self, path: bytes | int, follow: bool, entry: Entry) -> OSError | None:
        have = dict(self._xattrs(path, follow))
        want = {name: value for name, value in entry.extra.xattrs or () if self._keeps(name)}
        refused = None
        for name in have.keys() - want.keys():
            os.removexattr(path, name, follow_symlinks=follow)
        for name in sorted(want, key=ACLS.__contains__):  # an ACL may take away the right to write the others
            try:
                if have.get(name) != want[name]:
                    os.setxattr(path, name, want[name], follow_symlinks=follow)
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    raise
                refused = OSError(UNSUPPORTED, "ACLs (-A)" if name in ACLS else "extended attributes (-X)")
        return refused


def attributes_for(setup: Setup, is_source: bool) -> Attributes:
    return Attributes(setup)


def creation_mode(entry: Entry) -> int:
    """Private until its metadata is set, unless the umask is to decide."""
    owner = 0o700 if stat.S_ISDIR(entry.mode) else 0o600
    return entry.mode & 0o777 | owner if entry.mode & UMASKED else owner


def _narrowed(mode: int, entry: Entry) -> int:
    """Take back the owner's rights that `creation_mode` added."""
    return mode & PERMISSIONS & ~(0o700 & ~entry.mode)


def change_mode(directory: int, name: bytes, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=directory, follow_symlinks=False)
    except (RuntimeError, ValueError):  # a symlink, or a C library that cannot tell
        if stat.S_ISLNK(os.lstat(name, dir_fd=directory).st_mode):
            raise OSError(errno.ELOOP, "a symlink has taken its place") from None
        os.chmod(name, mode, dir_fd=directory)
