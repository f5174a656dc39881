"""Logins made by the system's ssh: one private master for each, which carries any number of streams."""

import asyncio
import os
import re
import shutil
from collections.abc import Mapping, Sequence

from psync.errors import Exit, LinkLost, PsyncError
from psync.link.askpass import Askpass, socket_folder, ssh_environment
from psync.link.mux import MuxConnection
from psync.link.process import Collector, ProcessStream, last_words
from psync.link.settings import Settings

# What scp turns off: ssh_config's wishes for interactive sessions would corrupt or block a transfer.
_PLAIN_SESSION = {
    "remotecommand": "none",
    "clearallforwardings": "yes",
    "permitlocalcommand": "no",
    "forwardagent": "no",
    "forwardx11": "no",
    "controlmaster": "no",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
}

# Runs ssh, and stops it when our end of its stdin closes, which even SIGKILL brings about.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill $$; rm -rf "$0") >/dev/null 2>&1 & exec "$@" </dev/null >/dev/null 3<&-'

_FINAL = re.compile(
    r"Permission denied|Host key verification failed|Too many authentication failures|Unable to negotiate"
    r"|Name or service not known|nodename nor servname|No address associated|Bad |not found"
)
_POLL_SECONDS = 0.005


def plain_session(settings: Settings) -> list[str]:
    """Flags that undo such wishes. Only those needed, since an older ssh does not know them all."""
    return [f"-o{name}={value}" for name, value in _PLAIN_SESSION.items() if settings.get(name, value) != value]


class MasterConnection(MuxConnection):
    def __init__(self, label: str, environment: Mapping[str, str]) -> None:
        self._folder = socket_folder()
        self._master: ProcessStream | None = None
        super().__init__(os.path.join(self._folder, "control"), label, environment)

    async def log_in(self, argv: Sequence[str], destination: str, askpass: Askpass | None, timeout: float) -> None:
        flags = [flag for flag in argv[1:] if not flag.startswith("-osessiontype=")]
        master = [argv[0], "-N", "-oControlMaster=yes", "-oControlPersist=no", *flags, "-S", self._path]
        ending, env = Collector(), ssh_environment(askpass)
        self._master = ProcessStream(
            ["/bin/sh", "-c", _TETHER, self._folder, *master, "--", destination], ending, b"", env
        )
        loop = asyncio.get_running_loop()
        deadline = loop.time() + 2 * timeout  # ssh's own timeout ends with the server's greeting
        while not os.path.exists(self._path):  # ssh listens there once it is logged in
            if ending.result.done():
                raise self._failure(last_words(ending.result.result().stderr), askpass)
            if loop.time() > deadline and not (askpass and askpass.prompted):
                raise LinkLost(Exit.CONNECT_TIMEOUT, f"{self._label} did not finish the login; raise --contimeout")
            await asyncio.wait([ending.result], timeout=_POLL_SECONDS)

    def close(self) -> None:
        super().close()
        if self._master:
            self._master.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _failure(self, complaint: str, askpass: Askpass | None) -> PsyncError:
        check = f"check that `ssh {self._label}` works"
        if askpass and askpass.refusal:
            return PsyncError(Exit.SSH, f"cannot log in to {self._label}: {askpass.refusal}; {check}")
        if "Host key verification failed" in complaint:
            check = f"run `ssh {self._label}` in a terminal to check its host key"
        message = f"cannot log in to {self._label}: {complaint.rstrip('.')}; {check}"
        if _FINAL.search(complaint):
            return PsyncError(Exit.SSH, message)
        return LinkLost(Exit.CONNECT_TIMEOUT if "timed out" in complaint else Exit.SSH, message)
