"""Starting an agent: here as a child process, or on a server through a one-line stub that reads the rest from stdin."""

import os
import shlex
import sys
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psync.agent
from psync.agent.messages import Setup
from psync.engines.native.channel import Channel
from psync.engines.native.end import AgentEnd
from psync.link.host import Host
from psync.link.process import open_process
from psync.link.streams import Connection

NO_PYTHON = (126, 127)  # exit statuses
_FOLDER = Path(psync.agent.__file__).parent
# No quote, backslash, dollar or exclamation mark: it passes unchanged through sh, fish and tcsh.
_STUB = "import sys,zlib;i=sys.stdin.buffer;exec(zlib.decompress(i.read(int(i.readline()))))"
_PYTHONS = "python3 /usr/local/bin/python3 /opt/homebrew/bin/python3 /usr/pkg/bin/python3 python"
_LOADER = """
import sys, zlib, importlib.machinery
if sys.version_info < (3, 8):
    sys.stderr.write("its Python is %d.%d" % sys.version_info[:2])
    sys.exit(126)
modules = dict(zip(NAMES, zlib.decompress(i.read(SIZE)).split(b"\\0")))
class Importer:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "psync_agent":
            return importlib.machinery.ModuleSpec(name, self, is_package="." not in name)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        name = module.__name__.partition(".")[2]
        exec(compile(modules.get(name, b""), name, "exec", optimize=2), vars(module))
sys.meta_path.insert(0, Importer())
from psync_agent.server import main
main()
"""


@cache
def payload() -> bytes:
    files = sorted(_FOLDER.glob("[a-z]*.py"))
    packed = zlib.compress(b"\0".join(file.read_bytes() for file in files), 6)
    loader = zlib.compress(f"NAMES = {[file.stem for file in files]}\nSIZE = {len(packed)}{_LOADER}".encode())
    return b"%d\n%s%s" % (len(loader), loader, packed)


def command(python: str | None, sudo: bool) -> str:
    """A command line that any login shell reads alike. `python` is a path, and stays one word."""
    run = f'exec {"sudo -n " if sudo else ""}"$p" -I -X utf8 -c "{_STUB}"'
    script = f'for p; do command -v "$p" >/dev/null && {run}; done; echo no Python was found >&2; exit 127'
    return f"exec sh -c '{script}' psync {shlex.quote(python) if python else _PYTHONS}"


def python_command(module: str, title: str) -> list[str]:
    """Runs one of our modules' `main` in a child that imports what this process does, but nothing of the user's."""
    path = [*(entry for entry in sys.path if entry not in ("", os.getcwd())), str(_FOLDER.parent.parent)]
    code = f"import sys; sys.path[:] = {path!r}; from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, title]


@dataclass
class AgentSite:
    """Where agents run: on `host`, or on this machine."""

    host: Host | None
    python: str | None = None
    sudo: bool = False

    async def open_end(self, connection: Connection | None, setup: Setup) -> AgentEnd:
        """Returns before the agent has answered: requests may follow at once."""
        channel = Channel(self.host.label if self.host else "the local agent", bool(connection), setup.timeout)
        end = AgentEnd(channel, setup)
        try:
            if connection:
                first = payload() + channel.take_early()
                channel.sent += len(payload())
                channel.attach(await connection.open(command(self.python, self.sudo), channel, first))
            else:
                argv = python_command("psync.agent.server", "psync-agent")
                channel.attach(await open_process(argv, channel, channel.take_early()))
        except BaseException:
            end.close()
            raise
        return end
