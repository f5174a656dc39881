"""The keys that a login may offer, in ssh's order."""

import base64
import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from psync.link.encoding import Fields
from psync.link.settings import Settings

_OPENSSH_KEY = b"openssh-key-v1\0"


class NeedsOpenSsh(Exception):
    """This login is one for the system's ssh. The text says why."""


@dataclass(frozen=True)
class Identity:
    public: bytes  # as offered: a key or a certificate; empty until a PEM file without a .pub is read
    path: str | None = None
    in_agent: bytes | None = None  # the agent's name for the key
    private: bytes | None = field(default=None, repr=False)  # decrypted, once it has been needed

    @property
    def kind(self) -> str:
        return Fields(self.public).text()


def from_files(paths: list[str]) -> list[Identity]:
    found = []
    for path in dict.fromkeys(paths):
        public = _embedded_public(path) or _read_public(f"{path}.pub") or _read_public(path)
        if public or os.access(path, os.R_OK):
            found.append(Identity(public or b"", path))
    return found


def arrange(files: list[Identity], agent_keys: list[bytes], settings: Settings) -> list[Identity]:
    """Certificates, configured keys that the agent holds, its other keys, then the remaining files."""
    held = [replace(each, in_agent=each.public) for each in files if each.public in agent_keys]
    unheld = [each for each in files if each.public not in agent_keys]
    listed = {each.public for each in files}
    others = [Identity(key, in_agent=key) for key in agent_keys if key not in listed]
    keys = [*held, *([] if settings.enabled("identitiesonly") else others), *unheld]

    certificates = []
    for path in settings.paths("certificatefile") or [f"{each.path}-cert.pub" for each in files]:
        if certificate := _read_public(path):
            owner = next((each for each in (*held, *unheld, *others) if _certifies(certificate, each.public)), None)
            if owner:
                certificates.append(replace(owner, public=certificate))
    offered = {each.public for each in certificates}
    return [*certificates, *(each for each in keys if each.public not in offered)]


def _certifies(certificate: bytes, key: bytes) -> bool:
    """A certificate repeats its key's fields, after its own type and a nonce."""
    try:
        fields, own = Fields(certificate), Fields(key)
        _type, _nonce = fields.string(), fields.string()
        numbers = key[4 + len(own.string()) :]
        return fields.take(len(numbers)) == numbers
    except ValueError:
        return False


def _read_public(path: str) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        kind, encoded, *_ = Path(path).read_bytes().split()
        public = base64.b64decode(encoded)
        if Fields(public).string() == kind:
            return public
    return None


def _embedded_public(path: str) -> bytes | None:
    """OpenSSH's format keeps the public half in the clear, even under a passphrase."""
    with contextlib.suppress(OSError, ValueError):
        body = b"".join(line for line in Path(path).read_bytes().splitlines() if not line.startswith(b"-----"))
        fields = Fields(base64.b64decode(body))
        if fields.take(len(_OPENSSH_KEY)) == _OPENSSH_KEY:
            _cipher, _kdf, _kdf_options, _count = fields.string(), fields.string(), fields.string(), fields.uint32()
            return fields.string()
    return None
