"""Proves who we are (RFC 4252), in one round trip where the key is known and with one attempt at a password."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from psync.errors import Exit, PsyncError
from psync.link.encoding import Fields, strings, uint32
from psync.link.identities import Identity, NeedsOpenSsh, arrange, from_files
from psync.link.prompts import Secrets, subject
from psync.link.route import Route
from psync.link.transport import Transport, asyncssh

SERVICE_ACCEPT, REQUEST, FAILURE, SUCCESS, METHOD_REPLY, INFO_RESPONSE = 6, 50, 51, 52, 60, 61

_CERTIFICATE = "-cert-v01@openssh.com"
_RSA_AGENT_FLAGS = {"rsa-sha2-512": 4, "rsa-sha2-256": 2, "ssh-rsa": 0}
_METHODS = {
    "publickey": "pubkeyauthentication",
    "keyboard-interactive": "kbdinteractiveauthentication",
    "password": "passwordauthentication",
}
_APPROVAL_SECONDS = 120  # a second factor may wait for a tap on a phone

Replies = asyncio.Queue[tuple[int, bytes] | Exception]


class Login:
    def __init__(
        self,
        route: Route,
        secrets: Secrets,
        transport: Transport,
        replies: Replies,
        ask_for_channel: Callable[[], None],
    ) -> None:
        self._ask_for_channel = ask_for_channel
        self._channel_asked = False
        self._route = route
        self._settings = route.settings
        self._secrets = secrets
        self._transport = transport
        self._replies = replies
        self._account = f"{self._settings.user}@{self._settings.get('hostkeyalias', self._settings.hostname)}"
        self._agent: asyncssh.SSHAgentClient | None = None
        self._host_key: bytes | None = None  # set if signatures are bound to it
        self._service_accepted = self._progressed = self._done = False
        self._offered: list[str] | None = None  # the methods that can continue, once the server has said
        self._accepted: list[Identity] = []
        self._problems: list[str] = []
        self.secret_sent = False

    async def run(self) -> None:
        try:
            await self._log_in()
        finally:
            if self._agent:
                self._agent.close()
        self._route.accepted = self._accepted
        if not self._channel_asked:
            self._ask_for_channel()

    async def _log_in(self) -> None:
        preferred = self._settings.names("preferredauthentications") or list(_METHODS)
        methods = [each for each in preferred if each in _METHODS and self._settings.enabled(_METHODS[each], True)]
        keys = await self._identities() if "publickey" in methods else []
        while not self._done:
            if not keys and "publickey" in methods:
                methods.remove("publickey")
            if self._offered is None and methods[:1] != ["publickey"]:
                await self._request("none")
                continue
            method = next((each for each in methods if self._offered is None or each in self._offered), None)
            if method is None:
                raise self.refusal()
            if method == "publickey":
                await self._try_key(keys.pop(0), last=not keys)
            else:
                methods.remove(method)
                await (self._try_password() if method == "password" else self._try_dialogue())

    def refusal(self) -> PsyncError:
        label = self._route.label
        problems = "; ".join(dict.fromkeys(self._problems)) or "no key was found"
        takes = f" (it takes {', '.join(self._offered)})" if self._offered else ""
        fix = f"Check that `ssh {label}` works, name a key with --identity, or run `psync setup {label}`"
        return PsyncError(Exit.SSH, f"{label} refused the login of {self._settings.user}{takes}: {problems}. {fix}")

    async def _identities(self) -> list[Identity]:
        known = self._route.accepted
        agent_keys: list[bytes] = []
        if (path := self._settings.agent_path()) and (known is None or any(each.in_agent for each in known)):
            self._agent = asyncssh.SSHAgentClient(path)
            with contextlib.suppress(OSError, ValueError):
                self._host_key = await self._transport.bind_agent(self._agent)
                agent_keys = [key.public_data for key in await self._agent.get_keys()]
        if known is not None:
            return list(known)
        first = from_files(self._route.first_keys)
        keys = arrange([*first, *from_files(self._settings.paths("identityfile"))], agent_keys, self._settings)
        return sorted(dict.fromkeys(keys), key=lambda each: each.path not in self._route.first_keys)

    async def _try_key(self, identity: Identity, last: bool) -> None:
        if not identity.public:
            if not (unlocked := await self._unlock(identity)):
                return
            identity = unlocked
        if not (algorithm := await self._algorithm(identity)):
            return
        offer = strings(algorithm.encode(), identity.public)
        # Ask first only where signing may trouble the user: a passphrase, or an agent that wants a confirmation.
        if identity.in_agent:
            ready = identity if last or self._route.accepted else None
        else:
            ready = await self._unlock(identity, quietly=True)
        if not ready:
            if await self._request("publickey", b"\0" + offer) is None:
                self._problems.append("it accepted no key")
                return
            if not (ready := identity if identity.in_agent else await self._unlock(identity)):
                return
        method, body = "publickey", b"\1" + offer
        if self._host_key:
            method, body = "publickey-hostbound-v00@openssh.com", body + strings(self._host_key)
        message = strings(self._transport.session_id) + bytes([REQUEST]) + self._header(method) + body
        if signature := await self._sign(ready, algorithm, message):
            self._transport.send(REQUEST, self._header(method) + body + strings(signature))
            if early := last and self._route.early_channel and self._transport.is_openssh:
                self._ask_for_channel()
            await self._outcome(0)
            if early:  # after a refusal the server has ignored it
                self._channel_asked = self._route.early_channel = self._done
            if self._progressed:
                self._accepted.append(ready)
                self._secrets.reusable &= not ready.kind.startswith("sk-")  # each signature takes a touch
            else:
                self._problems.append("it accepted no key")

    async def _algorithm(self, identity: Identity) -> str | None:
        choices = [identity.kind]
        if identity.kind.startswith("ssh-rsa"):
            # The server's list of signature algorithms comes before its answer to the service request.
            while not self._transport.server_signature_algorithms and not self._service_accepted:
                await self._next(self._route.timeout)
            known = self._transport.server_signature_algorithms or {b"ssh-rsa"}
            choices = [name + identity.kind[len("ssh-rsa") :] for name in _RSA_AGENT_FLAGS if name.encode() in known]
        allowed = self._settings.names("pubkeyacceptedalgorithms") or choices
        return next((each for each in choices if each in allowed), None)

    async def _unlock(self, identity: Identity, quietly: bool = False) -> Identity | None:
        """The identity with its private half; `quietly`, only if that takes no prompt."""
        if identity.private:
            return identity
        assert identity.path
        try:
            data, status = Path(identity.path).read_bytes(), os.stat(identity.path)
        except OSError as error:
            self._problems.append(f"{identity.path}: {error.strerror}")
            return None
        if status.st_uid == os.getuid() and status.st_mode & 0o077:
            self._problems.append(f"{identity.path} was not used because others can read it (chmod 600 it)")
            return None
        try:
            key = _import(data)
        except ValueError as error:
            if quietly:
                return None
            if "Passphrase" not in str(error):
                raise NeedsOpenSsh(f"only ssh can read {identity.path}") from None
            passphrase = await self._secrets.answer_later(f"Enter passphrase for key '{identity.path[:100]}': ")
            if not passphrase:
                self._problems.append(f"{identity.path} needs a passphrase")
                return None
            try:
                key = await asyncio.to_thread(_import, data, os.fsencode(passphrase))
            except ValueError:
                self._problems.append(f"the passphrase for {identity.path} is wrong")
                return None
        return replace(identity, public=identity.public or key.public_data, private=key.export_private_key())

    async def _sign(self, identity: Identity, algorithm: str, message: bytes) -> bytes | None:
        algorithm = algorithm.removesuffix(_CERTIFICATE)
        if identity.private:
            return _import(identity.private).sign(message, algorithm.encode())
        try:
            if self._agent and identity.in_agent:
                return await self._agent.sign(identity.in_agent, message, _RSA_AGENT_FLAGS.get(algorithm, 0))
        except (OSError, ValueError):
            self._problems.append("the ssh agent would not sign")
        return None

    async def _try_password(self) -> None:
        password = await self._secrets.answer_later(f"{self._account}'s password: ")
        if password is None:
            self._problems.append("there is nobody to ask for a password")
            return
        self.secret_sent = True
        if await self._request("password", b"\0" + strings(os.fsencode(password))) is not None:
            raise PsyncError(Exit.SSH, f"the password has expired; change it with `ssh {self._route.label}`")
        self._check_secret("the password is wrong")

    async def _try_dialogue(self) -> None:
        if not self._secrets.can_ask() and not self._secrets.answers:
            self._problems.append("there is nobody to ask for a password")
            return
        asked: list[str] = []
        reply = await self._request("keyboard-interactive", strings(b"", b""), _APPROVAL_SECONDS)
        while reply is not None:
            name, instruction, _language = reply.text(), reply.text(), reply.text()
            preamble = "".join(f"{line}\n" for line in (name, instruction) if line)
            answers = []
            for _ in range(reply.uint32()):
                question, echo = reply.text(), reply.flag()
                prompt = f"({self._account}) {question}"
                if prompt in asked:
                    self._problems.append("the answer is wrong")
                    raise self.refusal()
                asked.append(prompt)
                shown = prompt if subject(prompt) else preamble + prompt
                if (answer := await self._secrets.answer_later(shown, echo)) is None:
                    self._problems.append(f"nobody answered {question.strip()!r}")
                    raise self.refusal()
                answers.append(os.fsencode(answer))
                self.secret_sent = True
            self._transport.send(INFO_RESPONSE, uint32(len(answers)) + strings(*answers))
            reply = await self._outcome(_APPROVAL_SECONDS)
        if asked:
            self._check_secret("the password or code is wrong")
        if self._progressed and not (asked and all(map(subject, asked))):
            self._secrets.reusable = False

    def _check_secret(self, problem: str) -> None:
        """A refused secret is not tried again by another method: servers count each."""
        if not self._progressed:
            self._problems.append(problem)
            raise self.refusal()

    def _header(self, method: str) -> bytes:
        return strings(os.fsencode(self._settings.user), b"ssh-connection", method.encode())

    async def _request(self, method: str, body: bytes = b"", patience: float = 0) -> Fields | None:
        self._transport.send(REQUEST, self._header(method) + body)
        return await self._outcome(patience)

    async def _outcome(self, patience: float) -> Fields | None:
        """The method's own reply, or None if the server gave its verdict."""
        kind = SERVICE_ACCEPT
        while kind == SERVICE_ACCEPT:
            kind, fields = await self._next(max(patience, self._route.timeout))
        self._progressed = self._done = kind == SUCCESS
        if kind == FAILURE:
            self._offered = [each for each in fields.text().split(",") if each.isprintable()]
            self._progressed = fields.flag()
        return None if kind in (SUCCESS, FAILURE) else fields

    async def _next(self, timeout: float) -> tuple[int, Fields]:
        async with asyncio.timeout(timeout):
            reply = await self._replies.get()
        if isinstance(reply, Exception):
            raise reply
        self._service_accepted = True
        return reply[0], Fields(reply[1])


def _import(data: bytes, passphrase: bytes | None = None) -> asyncssh.SSHKey:
    # Checking an RSA key's primes takes longer than a round trip, and the key is the user's own.
    return asyncssh.import_private_key(data, passphrase, unsafe_skip_rsa_key_validation=True)
