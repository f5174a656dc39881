"""Runs psync, or rsync, as a user would: a route is a direction, and optionally an engine, as in `push-sftp`."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace

PSYNC = [sys.executable, "-m", "psync"]
ROUTES = ["local", "push", "pull"]


@dataclass(frozen=True)
class Abilities:
    """What a route keeps and supports. A test relaxes or skips by these, never by an engine's name."""

    lost: tuple[str, ...] = ()  # facts that a copy does not keep, as bench.treediff names them
    specials: bool = True  # makes FIFOs, sockets and devices
    long_paths: bool = True  # past 4,096 bytes
    any_time: bool = True  # before 1970, and after 2106
    owner_names: bool = True
    refused: tuple[str, ...] = ()  # long flags, or single letters with their dash


_SFTP = Abilities(
    lost=("nanos",),
    specials=False,
    long_paths=False,
    any_time=False,
    refused=("-H", "-A", "-X", "--remove-source-files", "--no-whole-file", "--no-W", "-M--fake-super"),
)
_SFTP_PUSH_REFUSES = ("--inplace", "--link-dest", "--partial-dir", "-K", "-S", "--sparse")
_RSYNC_REFUSES = ("-A", "-X", "--fake-super", "-M--fake-super", "--delay-updates", "--partial-dir", "--require-mount")
ABILITIES = {
    "sftp": _SFTP,
    "push-sftp": replace(_SFTP, refused=_SFTP.refused + _SFTP_PUSH_REFUSES),
    "pull-rsync": Abilities(long_paths=False, refused=(*_RSYNC_REFUSES, "--remove-source-files")),
    "push-rsync": Abilities(long_paths=False, refused=(*_RSYNC_REFUSES, "--link-dest", "-K")),
}


class Runner:
    def __init__(self, route, sshd, folder, launcher=()):
        """`launcher` is a command that psync is run through."""
        self.route = route
        self.direction, _, engine = route.partition("-")
        self.engine = engine or "native"
        self.can = ABILITIES.get(route) or ABILITIES.get(self.engine) or Abilities()
        self.sshd = sshd
        self.launcher = launcher
        self.env = {**sshd.env, "XDG_STATE_HOME": str(folder / "state"), "XDG_CONFIG_HOME": str(folder / "config")}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling would be half of each run's cost
        self.flags = {"native": [], "direct": ["--direct"]}.get(self.engine, [f"--engine={self.engine}"])

    def refused(self, flags):
        """Those of these flags that this route cannot honour."""
        words = flags.split() if isinstance(flags, str) else flags
        given = {word.partition("=")[0] for word in words}
        given |= {f"-{letter}" for word in words if word[0] == "-" and word[1:].isalpha() for letter in word[1:]}
        return sorted(given.intersection(self.can.refused))

    def operands(self, sources, dest):
        """Absolute paths, with the host in front where this route has one."""
        sources = sources if isinstance(sources, list) else [sources]
        far_source, far_dest = self.direction in ("pull", "relay"), self.direction in ("push", "relay")
        return [*("far:" * far_source + os.fsdecode(path) for path in sources), "far:" * far_dest + os.fsdecode(dest)]

    def command(self, flags, sources, dest):
        flags = flags.split() if isinstance(flags, str) else flags
        return [*self.launcher, *PSYNC, *flags, *self.flags, *self.operands(sources, dest)]

    def sync(self, flags, sources, dest, code=0, **popen):
        """Asserts the exit code, unless `code` is None."""
        done = subprocess.run(
            self.command(flags, sources, dest), env=self.env, capture_output=True, timeout=120, **popen
        )
        assert b"Traceback" not in done.stderr, done.stderr.decode(errors="replace")
        assert code in (None, done.returncode), (done.returncode, done.stderr.decode(errors="replace"))
        return done
