"""A tree with everything that -aHAXS keeps, and servers whose logins lack some of root's powers."""

import os
import shlex
import shutil
import subprocess

import pytest

MIB = 1 << 20
IS_ROOT = os.geteuid() == 0
NOBODY = 65534
needs_root = pytest.mark.skipif(not IS_ROOT, reason="needs root")
NET_RAW = bytes.fromhex("0100000200200000" + "00" * 12)  # cap_net_raw+ep


def setfacl(*arguments):
    if not shutil.which("setfacl"):
        pytest.skip("needs setfacl")
    if subprocess.run(["setfacl", *arguments], capture_output=True).returncode:
        pytest.skip("this file system has no ACLs")


def punch(path, size, *starts):
    """A file of holes, but for a page at each start."""
    with open(path, "wb") as file:
        file.truncate(size)
        for start in starts:
            file.seek(start)
            file.write(os.urandom(4096))


def flip(path, at=0):
    """Change one byte, and neither size nor time."""
    info = os.stat(path)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))


def rich_tree(top):
    for name in ("shared/inner", "plain", "far/away"):
        (top / name).mkdir(parents=True)
    for name in ("shared/bare", "shared/inner/bare", "acl", "masked", "tagged", "plain/first", "locked"):
        (top / name).write_text(name)
    (top / "large").write_bytes(os.urandom(5 * MIB))
    os.link(top / "plain/first", top / "far/away/second")
    os.link(top / "plain/first", top / "third")
    os.link(top / "large", top / "far/large")
    os.symlink("plain/first", top / "symlink")
    os.mkfifo(top / "fifo")
    punch(top / "holes", 3 * MIB, MIB)
    setfacl("-m", "u:1:rw,g:2:r,u:54321:x", top / "acl", top / "large")
    setfacl("-m", "g::rw,m::r", top / "masked")
    setfacl("-m", "g:3:rx,d:u:1:rwx", top / "shared")  # what is in it was there first, and has no ACL
    setfacl("-m", "d:o::r", top / "far")
    for name in ("tagged", "large", "plain", "locked"):
        os.setxattr(top / name, "user.colour", b"\0\xff" + name.encode())
    os.setxattr(top / "tagged", "user.empty", b"")
    os.chmod(top / "locked", 0o444)
    if IS_ROOT:
        (top / "ping").write_text("program")
        os.chown(top / "ping", 54321, 54322)
        os.chmod(top / "ping", 0o6755)
        os.setxattr(top / "ping", "security.capability", NET_RAW)
        os.setxattr(top / "tagged", "trusted.note", b"root's")
        os.lchown(top / "symlink", 1, 2)
        os.chown(top / "plain", 2, 3)
        os.mknod(top / "null", 0o20640, os.makedev(1, 3))
        os.mknod(top / "disk", 0o60600, os.makedev(259, 70000))
    return top


def shell_through(folder, *launcher):
    """The -e flag for a remote shell that runs its command here, behind `launcher`."""
    script = folder / "rsh"
    script.write_text(f'#!/bin/sh\nshift\nPATH=/usr/bin:/bin:/usr/sbin:/sbin\nexec {shlex.join(launcher)} sh -c "$*"\n')
    script.chmod(0o755)
    return f"--rsh={script}"


def as_nobody(folder):
    return shell_through(folder, "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
