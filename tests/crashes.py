"""The seeded crash test: `python -m tests.crashes FIRST COUNT [STEP]` prints a line for each seed.

A seed decides an old and a new tree, a route, flags and one fault. Nothing in psync knows of the faults: they come
from signals, from shaky_shell.py and from a limit on the size of files.
"""

import asyncio
import contextlib
import ctypes
import os
import random
import resource
import select
import shlex
import signal
import stat
import struct
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import psync.cli.sync
import psync.link.native  # noqa: F401  (both are imported once here, for all the runs that are forked)
from bench.treediff import differences
from psync.agent.temps import is_temp
from psync.cli.main import main as psync_main
from psync.link.host import Host
from psync.options import Location, SshOptions
from psync.state.memory import remember
from psync.tune.controller import Memo
from tests import crash_trees, processes
from tests.sshd import Sshd
from tests.tcp_relay import TcpRelay

SHELL = Path(__file__).with_name("shaky_shell.py")
# Each fault, and the exit codes that may follow it. psync has to ride out most of them by itself.
FAULTS = {
    "kill-coordinator": (0, -signal.SIGKILL),
    "kill-agent": (0,),
    "cut": (0,),
    "flip": (0,),
    "stall": (0, 30),  # on a busy machine its short timeout may run out
    "fail-write": (0, 23),
    "interrupt": (0, 20),
    "kill-worker": (0,),
}
_ON_THE_WIRE = ("cut", "flip", "stall")
_EXTRAS = ["--delay-updates", "--sparse", "--partial-dir=.part", "--no-compress", "-W", "--no-W", "-H", "-c"]
_CHANGES = 0x2 | 0x80 | 0x100 | 0x200  # inotify: written, renamed, made, deleted
_PATIENCE = 600  # seconds, after which a run counts as hung
_LIBC = ctypes.CDLL(None)


class Run:
    """psync in a session of its own. Forking spares it the imports, which are a third of a small run."""

    def __init__(self, words, folder, prepare=lambda: None):
        self._log = folder / "stderr"
        self.pid = os.fork()
        if not self.pid:
            code = 99
            try:
                os.setsid()
                os.dup2(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
                os.environ["XDG_STATE_HOME"] = str(folder / "state")
                prepare()
                code = psync_main(words)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(code)
        self.ended = os.pidfd_open(self.pid)

    def finish(self, codes):
        try:
            assert select.select([self.ended], [], [], _PATIENCE)[0], "it hung"
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            processes.wait_for(lambda: not processes.session(self.pid), "its processes to end", _PATIENCE)
        finally:
            os.close(self.ended)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        said = self._log.read_text(errors="replace")
        assert code in codes and "Traceback" not in said and (code or not said), f"exit {code}: {said}"
        return code


@contextlib.contextmanager
def watching(dest):
    watch = _LIBC.inotify_init1(os.O_CLOEXEC)
    try:
        for folder, _, _ in os.walk(dest):
            assert _LIBC.inotify_add_watch(watch, os.fsencode(folder), _CHANGES) >= 0
        yield watch
    finally:
        os.close(watch)


def await_changes(watch, run, count):
    """Whether the destination changed so many times before the run ended."""
    while count > 0:
        if run.ended in select.select([watch, run.ended], [], [], _PATIENCE)[0]:
            return False
        events = os.read(watch, 1 << 16)
        while events:
            events, count = events[16 + struct.unpack_from("I", events, 12)[0] :], count - 1
    return True


def kill_one(run, rng, title):
    family = [pid for pid in processes.descendants(run.pid) if title(processes.command_line(pid))]
    # A lane's own agent does more harm by dying than the idle scanners that it has forked.
    elders = [pid for pid in family if not any(pid in processes.descendants(other) for other in family)]
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(rng.choice(elders if rng.random() < 0.8 else family), signal.SIGKILL)
        return True
    return False


def strike(fault, run, rng):
    if fault == "kill-coordinator":
        os.kill(run.pid, signal.SIGKILL)
    elif fault == "interrupt":
        os.killpg(run.pid, signal.SIGINT)
    else:
        return kill_one(run, rng, lambda line: b" -c " in line.replace(b"\0", b" ") and b"shaky_shell" not in line)
    return True


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def run_and_kill_worker(words, folder, rng, relay):
    """A small job starts a worker only where the last run had one. Holding the first connection gives it work."""

    def remember_worker():
        host = asyncio.run(Host.resolve(Location(b"", "far"), SshOptions(port=relay.port)))
        for key in (f"native . {host.key}", f"native {host.key} ."):
            remember("tuning", key, Memo(0.0, 2, 1).stored())

    def on_data(number):
        if number == 0 and relay.carried[0] > 1 << 20 and not killed.wait(20):
            killed.set()
        if number and relay.carried[number] > offset and not killed.is_set():
            struck.append(kill_one(run, rng, lambda line: b"psync-worker" in line))
            killed.set()

    killed, struck, offset = threading.Event(), [], rng.randrange(100_000, 2 << 20)
    relay.on_data = on_data
    run = Run(words, folder, remember_worker)
    return run.finish(FAULTS["kill-worker"]), any(struck)


def check_whole(old, new, dest, doomed):
    now = crash_trees.read(dest)
    for path, node in now.items():
        if not is_temp(os.fsencode(path.name)) and ".part" not in path.parts and node.kind != stat.S_IFDIR:
            versions = [tree[path] for tree in (old, new) if path in tree]
            assert any(node.is_version(version) for version in versions), f"{path} is neither the old nor the new"
    for path in old.keys() - now.keys():
        changes_kind = any(above in new and new[above].kind != old[above].kind for above in (path, *path.parents[:-1]))
        assert path in doomed or changes_kind, f"{path} was deleted outside the plan"


def check_converged(folder, wanted):
    now = crash_trees.read(folder / "dest")
    wrong = [str(path) for path in wanted.keys() | now.keys() if wanted.get(path) != now.get(path)]
    assert not wrong, f"not as they should be: {sorted(wrong)}"
    assert not [line for line in differences(folder / "source", folder / "dest") if "extra" not in line]
    assert not [path for path in folder.glob("state/psync/*") if path.suffix in (".manifest", ".lock")]


def trial(seed, folder, relay):
    """Returns what was done, in words. Raises AssertionError."""
    rng = random.Random(seed)
    fault = list(FAULTS)[seed % len(FAULTS)]
    route = rng.choice(["push", "pull"] + ["local"] * (fault not in (*_ON_THE_WIRE, "kill-worker")))
    delete = rng.choice([None, "--delete", "--delete", "--delete-before"])
    old, new = crash_trees.pair(rng, 4 if fault == "kill-worker" else 1)
    source, dest, plan = folder / "source", folder / "dest", folder / "plan"
    for tree, root in ((new, source), (old, dest)):
        crash_trees.write(tree, root)
    bystanders = crash_trees.add_bystanders(folder, old)
    doomed = crash_trees.doomed(old, new, bool(delete))
    wanted = {**{path: node for path, node in old.items() if path not in doomed}, **new}

    flags = [
        "-a",
        "--force",
        "--exclude=*.keep",
        "--engine=native",
        *filter(None, [delete]),
        *rng.sample(_EXTRAS, rng.randrange(3)),
    ]
    # Faults on the wire need the shaky shell, a worker needs a login of its own, and the rest take either.
    by_ssh = fault == "kill-worker" or (fault not in (*_ON_THE_WIRE, "kill-agent") and rng.random() < 0.3)
    reach = relay.flags if by_ssh else ["-e", shlex.join([sys.executable, "-IS", str(SHELL), str(plan)])]
    operands = [*reach, "far:" * (route == "pull") + f"{source}/", "far:" * (route == "push") + f"{dest}/"]
    lanes = [f"-j{rng.choice([1, 2, 2, 3])}"] * (fault != "kill-worker")
    if fault in _ON_THE_WIRE:
        bulk, back = ("up", "down") if route == "push" else ("down", "up")
        size = sum(len(node.data) for path, node in new.items() if node != old.get(path))
        spots = [(bulk, rng.randrange(size // 8)), (bulk, rng.randrange(size // 3)), (back, rng.randrange(1200))]
        plan.write_text("{} {} {}".format(fault, *rng.choice([*spots, (bulk, rng.randrange(4000))])))
    timeout = ["--timeout=4"] * (fault == "stall")
    print(seed, fault, route + "-ssh" * (by_ssh and route != "local"), *lanes, *flags[4:], end=" ", flush=True)

    words, struck = [*flags, *lanes, *timeout, *operands], False
    if fault == "kill-worker":
        code, struck = run_and_kill_worker(words, folder, rng, relay)
    elif fault == "fail-write":
        largest = rng.randrange(1 << 15, 1 << rng.choice([17, 22]))
        code = Run(words, folder, lambda: limit_file_size(largest)).finish(FAULTS[fault])
    else:
        with watching(dest) as watch:
            run = Run(words, folder)
            if fault not in _ON_THE_WIRE:
                struck = await_changes(watch, run, rng.randint(1, len(new))) and strike(fault, run, rng)
            code = run.finish(FAULTS[fault])
    struck = not plan.exists() if fault in _ON_THE_WIRE else bool(code) if fault == "fail-write" else struck
    plan.unlink(missing_ok=True)
    check_whole(old, new, dest, doomed)
    if code:
        Run([*flags, "-j1", *operands], folder).finish([0])
    check_converged(folder, wanted)
    assert crash_trees.read(source) == new, "the source changed"
    assert crash_trees.read(folder / "outside") == bystanders, "something outside the destination changed"
    return f"{'struck' if struck else 'missed'} exit={code}"


def main(first, count, step=1):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that sshd is stopped too
    failures, memory = 0, "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory() as keys, Sshd(keys) as sshd:
        os.environ.clear()
        os.environ.update(sshd.env)
        for seed in range(first, first + count * step, step):
            with tempfile.TemporaryDirectory(dir=memory) as folder, TcpRelay(sshd) as relay:
                try:
                    print(trial(seed, Path(folder), relay), "ok", flush=True)
                except AssertionError as error:
                    failures += 1
                    print("FAILED", str(error) or traceback.format_exc(), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
