"""Answers the prompts of the system's ssh, so that many logins cost the user one."""

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
from pathlib import Path

from psync.link.prompts import Secrets, subject, tell


def socket_folder() -> str:
    """A private folder whose path leaves room for a socket's name, and holds nothing that ssh would expand."""
    base = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="psync-", dir=base if len(base) < 60 and not set(base) & set("%$") else "/tmp")


class Askpass:
    """Serves askpass.sh from a thread. Secrets cross a private socket, never the environment or the disk."""

    def __init__(self, secrets: Secrets) -> None:
        self.prompted = False
        self.refusal: str | None = None  # why the last ssh was stopped
        self._secrets = secrets
        self._asked: set[tuple[int, str]] = set()
        self._stop = threading.Event()
        self._folder = socket_folder()
        self._path = os.path.join(self._folder, "askpass")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._path)
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def environment(self) -> dict[str, str]:
        return {
            "SSH_ASKPASS": str(Path(__file__).with_name("askpass.sh")),
            "PSYNC_ASKPASS_PYTHON": sys.executable,
            "PSYNC_ASKPASS_SOCKET": self._path,
        }

    def close(self) -> None:
        self._stop.set()
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as waker:
            waker.connect(self._path)
        self._thread.join(1)  # long enough for an open prompt to restore the terminal
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _serve(self) -> None:
        while not self._stop.is_set():
            with contextlib.suppress(OSError, ValueError), self._listener.accept()[0] as client:
                with client.makefile("rb") as request:
                    ssh_pid, hint, prompt = json.loads(request.readline())
                client.sendall(json.dumps(self._answer(ssh_pid, hint, prompt)).encode())

    def _answer(self, ssh_pid: int, hint: str, prompt: str) -> str | None:
        """None stops that ssh."""
        self.prompted = True
        if hint == "none":  # "touch your security key"
            self._secrets.reusable = False
            tell(prompt)
            return ""
        about = subject(prompt)
        if about and (ssh_pid, about) in self._asked:
            self.refusal = f"the {about.replace(' ', ' for ', 1)} is wrong"
            return None
        if about:
            self._asked.add((ssh_pid, about))
        about_host_key = "(yes/no" in prompt or "'yes'" in prompt
        answer = self._secrets.answer(prompt, about_host_key or hint == "confirm", self._stop)
        if answer is None and about and about.startswith("passphrase"):
            return ""  # ssh goes on to its next key
        if answer is None:
            self.refusal = f"nobody answered {prompt.strip()!r}"
        return answer


def ssh_environment(askpass: Askpass | None) -> dict[str, str]:
    """Without an Askpass every prompt fails, also those of a jump host's ssh, which does not inherit BatchMode."""
    relay = askpass.environment() if askpass else {"SSH_ASKPASS": "false"}
    return {**os.environ, **relay, "SSH_ASKPASS_REQUIRE": "force"}
