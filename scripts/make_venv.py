"""Bring .venv up to date with requirements.lock. usage: make_venv.py run|dev"""

import compileall
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
LOCK = ROOT / "requirements.lock"
STAMPS = VENV / "stamps"  # its presence marks an environment as made here


def holds(level, wanted):
    stamp = STAMPS / level
    return stamp.exists() and stamp.read_bytes() == wanted and (VENV / "bin/python").exists()


def run(*command):
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd=ROOT).returncode:
        sys.exit(f"psync: could not set up {VENV}. It needs Python's venv module and a reachable package index.")


def install(*arguments):
    run(VENV / "bin/python", "-Im", "pip", "install", "-q", "--disable-pip-version-check", "-c", LOCK, *arguments)


def main(level):
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs on whatever python3 is)
        sys.exit(f"psync needs Python 3.11 or later, and python3 is {sys.version.split()[0]}. Put a newer one on PATH.")
    # A second start waits here, then finds the work done.
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX)
    if (VENV / "pyvenv.cfg").exists() and not STAMPS.exists():
        sys.exit(f"psync: {VENV} is your own and lacks what is needed. Remove it, or install '.[dev]' into it.")
    # scripts/venv.sh makes the same text. A moved clone needs a new environment too.
    wanted = os.fsencode(ROOT) + b"\n" + LOCK.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    if not holds(level, wanted):
        if sys.stderr.isatty():
            print(f"psync: setting up {VENV}", file=sys.stderr)
        if not holds("run", wanted):
            STAMPS.mkdir(parents=True, exist_ok=True)
            for stamp in STAMPS.iterdir():
                stamp.unlink()
            for folder in ("bin", "lib"):
                shutil.rmtree(VENV / folder, ignore_errors=True)
            run(sys.executable, "-Im", "venv", VENV)
            install("hatchling", "editables")
        install("--no-build-isolation", "-e", ".[dev]" if level == "dev" else ".")
    # pip compiles the dependencies, but not an editable project.
    compileall.compile_dir(ROOT / "psync", quiet=2)
    for name in {"run", level}:
        (STAMPS / name).write_bytes(wanted)


if __name__ == "__main__":
    main(sys.argv[1])
