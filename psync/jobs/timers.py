"""A command and a time of day, as systemd units or a crontab line."""

import re
import shlex
from collections.abc import Mapping, Sequence
from datetime import time

from psync.errors import Exit, PsyncError


def _check(words: Sequence[str]) -> None:
    for word in words:
        if not word.isprintable():
            raise PsyncError(Exit.USAGE, f"a schedule cannot hold the path {word}; use one without control characters")


def crontab_line(argv: Sequence[str], environment: Mapping[str, str], at: time) -> str:
    _check([*argv, *environment.values()])
    words = [*(f"{name}={shlex.quote(value)}" for name, value in environment.items()), *map(shlex.quote, argv)]
    # cron ends the command at a bare %, and some keep the backslash before one: so it stands outside any quotes.
    command = " ".join(word.replace("%", r"'\%'" if "'" in word else r"\%") for word in words)
    return f"{at.minute} {at.hour} * * * {command}"


def _unit_word(word: str) -> str:
    word = word.replace("%", "%%")
    return word if re.fullmatch(r"[\w/.=-]+", word) else '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'


def service(title: str, argv: Sequence[str], environment: Mapping[str, str]) -> str:
    _check([*argv, *environment.values()])
    words = [argv[0], *(word.replace("$", "$$") for word in argv[1:])]
    lines = [
        "[Unit]",
        f"Description=psync: {title}",
        "Wants=network-online.target",
        "After=network-online.target",
        "",
        "[Service]",
        "Type=oneshot",
        *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in environment.items()),
        f"ExecStart={' '.join(map(_unit_word, words))}",
        "KillMode=mixed",  # psync stops its own processes, and then runs the job's hooks
        f"SuccessExitStatus={Exit.STOPPED:d}",
    ]
    return "\n".join(lines)


def timer(title: str, at: time) -> str:
    lines = ["[Unit]", f"Description=psync: {title}, daily", "", "[Timer]", f"OnCalendar=*-*-* {at:%H:%M:%S}"]
    return "\n".join([*lines, "Persistent=true", "", "[Install]", "WantedBy=timers.target"])
