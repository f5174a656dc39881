"""Asks the user at most once for each secret, and remembers those that can be used again."""

import asyncio
import os
import re
import select
import subprocess
import termios
import threading
from dataclasses import dataclass, field

from psync.link.process import printable

_POLL_SECONDS = 0.05
_ONE_TIME = re.compile(r"one[- ]?time|\botp\b|oath|token|code\b|\bnew\b|yubikey", re.IGNORECASE)
_PASSPHRASE = re.compile(r"Enter passphrase for key '(.*)': $", re.DOTALL)
_ACCOUNT = re.compile(r"\((\S+@\S+)\) |(\S+@\S+)'s password: $")


def subject(prompt: str) -> str | None:
    """What a prompt in ssh's wording asks for; None if the answer will not do twice."""
    if key := _PASSPHRASE.match(prompt):
        return f"passphrase {key[1]}"
    if account := _ACCOUNT.match(prompt):
        question = prompt[account.end() :]
        if account[2] or ("password" in question.lower() and not _ONE_TIME.search(question)):
            return f"password {account[1] or account[2]}"
    return None


@dataclass
class Secrets:
    """One host's answers. They live in memory only, and reach workers through a pipe."""

    may_ask: bool
    reusable: bool = True  # false once a login took a one-time answer
    answers: dict[str, str] = field(default_factory=dict, repr=False)

    def can_ask(self) -> bool:
        return self.may_ask and (_askpass_program() is not None or _has_terminal())

    def answer(self, prompt: str, echo: bool, stop: threading.Event) -> str | None:
        """The remembered answer, or else the user's; None if there is neither. Gives up when `stop` is set."""
        about = subject(prompt)
        if about in self.answers:
            return self.answers[about]
        reply = ask(prompt, echo, stop) if self.can_ask() else None
        if reply is not None and about:
            self.answers[about] = reply
        elif reply is not None and not echo:
            self.reusable = False
        return reply

    async def answer_later(self, prompt: str, echo: bool = False) -> str | None:
        stop = threading.Event()
        try:
            return await asyncio.to_thread(self.answer, prompt, echo, stop)
        finally:
            stop.set()


def ask(prompt: str, echo: bool, stop: threading.Event) -> str | None:
    program = _askpass_program()
    return _ask_program(program, printable(prompt), stop) if program else _ask_terminal(printable(prompt), echo, stop)


def tell(notice: str) -> None:
    if _has_terminal():
        with open("/dev/tty", "w", errors="replace") as terminal:
            print(printable(notice), file=terminal)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return False
    return True


def _askpass_program() -> str | None:
    """ssh's rules for SSH_ASKPASS."""
    require = os.environ.get("SSH_ASKPASS_REQUIRE", "").lower()
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    wanted = require == "force" or (display and require != "never" and (require == "prefer" or not _has_terminal()))
    return (os.environ.get("SSH_ASKPASS") or "ssh-askpass") if wanted else None


def _ask_program(program: str, prompt: str, stop: threading.Event) -> str | None:
    try:
        child = subprocess.Popen([program, prompt], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    except OSError:
        return None
    with child:
        while not stop.is_set():
            try:
                output, _ = child.communicate(timeout=_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                continue
            return os.fsdecode(re.split(rb"[\r\n]", output)[0]) if child.returncode == 0 else None
        child.kill()
    return None


def _ask_terminal(prompt: str, echo: bool, stop: threading.Event) -> str | None:
    # Not getpass, which cannot be interrupted from another thread and would leave echo off.
    with open("/dev/tty", "r+b", buffering=0) as terminal:
        before = termios.tcgetattr(terminal)
        during = [*before]
        if not echo:
            during[3] &= ~termios.ECHO
        termios.tcsetattr(terminal, termios.TCSAFLUSH, during)
        try:
            terminal.write(prompt.encode())
            while not select.select([terminal], [], [], _POLL_SECONDS)[0]:
                if stop.is_set():
                    return None
            line = terminal.read(4096)
            return os.fsdecode(line.rstrip(b"\r\n")) if line else None
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, before)
            if not echo:
                terminal.write(b"\n")
