"""Runs psync, or rsync, as a user would: a route is a direction, and optionally an engine, as in `push-sftp`."""

import os
import subprocess
import sys

PSYNC = [sys.executable, "-m", "psync"]
ROUTES = ["local", "push", "pull"]


class Runner:
    def __init__(self, route, sshd, folder):
        self.direction, _, engine = route.partition("-")
        self.engine = engine or "native"
        self.sshd = sshd
        self.env = {**sshd.env, "XDG_STATE_HOME": str(folder / "state"), "XDG_CONFIG_HOME": str(folder / "config")}
        self.flags = {"native": [], "direct": ["--direct"]}.get(self.engine, [f"--engine={self.engine}"])

    def operands(self, sources, dest):
        """Absolute paths, with the host in front where this route has one."""
        sources = sources if isinstance(sources, list) else [sources]
        far_source, far_dest = self.direction in ("pull", "relay"), self.direction in ("push", "relay")
        return [*("far:" * far_source + os.fsdecode(path) for path in sources), "far:" * far_dest + os.fsdecode(dest)]

    def command(self, flags, sources, dest):
        flags = flags.split() if isinstance(flags, str) else flags
        return [*PSYNC, *flags, *self.flags, *self.operands(sources, dest)]

    def sync(self, flags, sources, dest, code=0, **popen):
        """Asserts the exit code, unless `code` is None."""
        done = subprocess.run(
            self.command(flags, sources, dest), env=self.env, capture_output=True, timeout=120, **popen
        )
        assert b"Traceback" not in done.stderr, done.stderr.decode(errors="replace")
        assert code in (None, done.returncode), (done.returncode, done.stderr.decode(errors="replace"))
        return done
