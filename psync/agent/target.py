"""A destination's tree: where it is, and how an entry takes its real name or leaves it."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from . import accounts, content, system, temps
from .attributes import Attributes
from .coding import sha256
from .entries import join
from .handles import READ, Handles, absolute
from .messages import DestInfo, Refusal, Setup


def locate(setup: Setup, lone: bytes | None, privileged: bool) -> DestInfo:
    """rsync's rules: a lone file takes the destination's name, unless that is or ends like a directory."""
    typed = setup.dest or b"."
    path = absolute(os.path.expanduser(typed) if setup.remote else typed)
    root, name, shown = path, None, os.fsdecode(typed)
    try:
        exists = stat.S_ISDIR(os.stat(path).st_mode)
        in_the_way = not exists
    except FileNotFoundError:
        exists, in_the_way = False, os.path.islink(path.rstrip(b"/"))
    except OSError as error:
        raise Refusal(3, f"cannot use the destination {shown}: {error.strerror}") from None
    if lone and not exists and not path.endswith((b"/", b"/.")):
        root, name = os.path.split(path)
        exists = os.path.isdir(root)
    elif in_the_way:
        raise Refusal(3, f"the destination {shown} must be a directory to take a directory or several files")
    parent = root if name else os.path.dirname(root.rstrip(b"/.") if root.endswith(b"/.") else root.rstrip(b"/"))
    if not (exists or setup.writing.mkpath or os.path.isdir(parent)):
        advice = "Is its disk mounted? --mkpath makes missing parents"
        raise Refusal(3 if name else 11, f"cannot make {shown}: {os.fsdecode(parent)} does not exist. {advice}")
    nearest = root
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    free = _free_space(nearest, local=setup.sources is not None)
    gids = {os.getegid(), *os.getgroups()}
    groups = {**dict.fromkeys(gids, ""), **dict(accounts.group_names(gids))}
    return DestInfo(root, name, exists, system.mount_point(root), free, privileged, list(groups.items()))


def _free_space(path: bytes, local: bool) -> int | None:
    """None where compression or reflinks may let more fit than there is room for."""
    kind, space = system.file_system(os.stat(path).st_dev), os.statvfs(path)
    if not space.f_blocks or kind not in (b"ext2", b"ext3", b"ext4", b"tmpfs", b"vfat", b"exfat", local or b"xfs"):
        return None
    return (space.f_bfree if os.geteuid() == 0 else space.f_bavail) * space.f_frsize


class Target:
    def __init__(self, setup: Setup, root: bytes, attributes: Attributes) -> None:
        self.writing = writing = setup.writing
        self.attributes = attributes
        self.root = root
        self.directory = Handles(root, lambda path: writing.keep_dirlinks)
        # Resolved now, since in a dry run "../earlier" may start from a root that is never made.
        self.references = [Handles(os.path.realpath(os.path.join(root, path))) for path in writing.link_dest or ()]
        self._backups = Handles(os.path.join(root, writing.backup_dir)) if writing.backup_dir else None
        self._announced = False
        self.announce_early()

    def announce_early(self) -> None:
        """Every agent holds the job's lock, since its staged files outlive the lane that wrote them."""
        with contextlib.suppress(OSError):  # the destination may not exist yet
            self.announce()

    def announce(self) -> None:
        """Call before making a temporary file, so that no other job sweeps it away."""
        if not self._announced:
            temps.announce(self.directory(b""), self.writing.job)
            self._announced = True

    def release(self) -> None:
        for handles in (self.directory, *self.references, self._backups):
            if handles:
                handles.close()

    def scratch_name(self) -> bytes:
        self.announce()
        return temps.batch_pattern(self.writing.job, temps.new_token()) % 0

    def install(self, temp: bytes, path: bytes, name: bytes) -> None:
        """Give a finished entry its name, in one step. An empty directory in the way is removed."""
        directory = self.directory(path)
        if self.writing.backup and not self._is_repeated(temp, path, name):
            self.back_up(path, name, linked=True)
        try:
            os.rename(temp, name, src_dir_fd=directory, dst_dir_fd=directory)
        except IsADirectoryError:
            os.rmdir(name, dir_fd=directory)
            os.rename(temp, name, src_dir_fd=directory, dst_dir_fd=directory)

    def _is_repeated(self, temp: bytes, path: bytes, name: bytes) -> bool:
        """Whether a lane that then died has put this very file in place. Its backup must not be replaced by it."""

        def version(name: bytes, whole: bool) -> object:
            info = os.lstat(name, dir_fd=self.directory(path))
            if not (whole and stat.S_ISREG(info.st_mode)):
                return info.st_size, info.st_mode, stat.S_ISLNK(info.st_mode) and os.readlink(name, dir_fd=directory)
            with open(os.open(name, READ | os.O_NOFOLLOW, dir_fd=directory), "rb") as file:
                return content.checksum(file.fileno(), info.st_size, sha256)

        try:
            os.lstat(name + self.writing.suffix, dir_fd=(self._backups or self.directory)(path))
            directory = self.directory(path)
            return all(version(temp, whole) == version(name, whole) for whole in (False, True))
        except OSError:
            return False

    def discard(self, path: bytes, temp: bytes) -> None:
        with contextlib.suppress(OSError):
            os.unlink(temp, dir_fd=self.directory(path))

    def unlink(self, path: bytes, name: bytes) -> None:
        suffix = self.writing.suffix
        if self.writing.backup and (self._backups or not name.endswith(suffix)):
            self.back_up(path, name, linked=True)
        os.unlink(name, dir_fd=self.directory(path))

    def back_up(self, path: bytes, name: bytes, linked: bool) -> None:
        """Keep the present version, if there is one, under its backup name too."""
        directory = self.directory(path)
        try:
            info = os.lstat(name, dir_fd=directory)
        except FileNotFoundError:
            return
        if stat.S_ISDIR(info.st_mode):
            return
        holder = self._backup_directory(path) if self._backups else directory
        temp = self.scratch_name()
        try:
            try:
                if not linked:
                    raise OSError(errno.EXDEV, "it is about to be overwritten in place")
                os.link(name, temp, src_dir_fd=directory, dst_dir_fd=holder, follow_symlinks=False)
            except OSError:
                self.duplicate(directory, name, info, holder, temp)
            with contextlib.suppress(OSError):
                os.rmdir(name + self.writing.suffix, dir_fd=holder)
            os.rename(temp, name + self.writing.suffix, src_dir_fd=holder, dst_dir_fd=holder)
        finally:
            discard(holder, temp)  # a rename between two links to one file leaves both

    def _backup_directory(self, path: bytes) -> int:
        """Directories made here take the owner and mode of those that they mirror."""
        assert self._backups
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._backups(path)
        os.makedirs(self._backups.root, exist_ok=True)
        above = b""
        for name in path.split(b"/") if path else ():
            holder, above = self._backups(above), join(above, name)
            with contextlib.suppress(FileNotFoundError, IsADirectoryError, PermissionError):
                os.unlink(name, dir_fd=holder)
            info = os.fstat(self.directory(above))
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, info.st_mode & 0o7777 | 0o700, dir_fd=holder)
                if os.geteuid() == 0:
                    os.chown(name, info.st_uid, info.st_gid, dir_fd=holder, follow_symlinks=False)
        return self._backups(path)

    def duplicate(self, directory: int, name: bytes, info: os.stat_result, holder: int, temp: bytes) -> None:
        from .scanner import entry_of

        entry = entry_of(directory, name, info, self.attributes)
        if stat.S_ISREG(entry.mode):
            source = os.open(name, READ | os.O_NOFOLLOW, dir_fd=directory)
            with open(source, "rb"), open(create(holder, temp, 0o600), "wb") as copy:
                content.Copier().copy(source, copy.fileno(), 0, entry.size)
                system.flush_file(copy.fileno())
        else:
            self.attributes.make_special(holder, temp, entry)
        self.attributes.apply_at(holder, temp, entry if self.attributes.privileged else entry._replace(uid=-1, gid=-1))
        os.utime(temp, ns=(info.st_atime_ns, info.st_mtime_ns), dir_fd=holder, follow_symlinks=False)

    def open_in_place(self, path: bytes, name: bytes, mode: int, again: bool = False) -> int:
        """For --inplace: the file under its real name. Anything else there is replaced."""
        directory = self.directory(path)
        try:
            info = os.lstat(name, dir_fd=directory)
        except FileNotFoundError:
            return create(directory, name, mode)
        if stat.S_ISDIR(info.st_mode):
            os.rmdir(name, dir_fd=directory)
        elif not stat.S_ISREG(info.st_mode) or (self.references and info.st_nlink > 1):
            self.unlink(path, name)
        else:
            if self.writing.backup and not again:
                self.back_up(path, name, linked=False)
            if not os.access(name, os.R_OK | os.W_OK, dir_fd=directory):
                os.chmod(name, info.st_mode & 0o7777 | 0o600, dir_fd=directory)
            return os.open(name, REOPEN, dir_fd=directory)
        return create(directory, name, mode)


REOPEN = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL


def create(directory: int, name: bytes, mode: int) -> int:
    return os.open(name, CREATE, mode, dir_fd=directory)


def discard(directory: int, temp: bytes) -> None:
    with contextlib.suppress(OSError):
        os.unlink(temp, dir_fd=directory)
