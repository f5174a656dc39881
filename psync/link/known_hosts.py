"""Finds one host's lines in known_hosts files. Deciding about a host that is not there is left to ssh."""

import base64
import contextlib
import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from psync.link.settings import matches


@dataclass
class KnownKeys:
    """Public keys, each as "type base64"."""

    trusted: list[bytes] = field(default_factory=list)
    authorities: list[bytes] = field(default_factory=list)
    revoked: list[bytes] = field(default_factory=list)


def look_up(name: str, files: Iterable[str]) -> KnownKeys:
    """Like ssh, skips files that it cannot read and lines that it cannot parse."""
    known = KnownKeys()
    marked = {b"@cert-authority": known.authorities, b"@revoked": known.revoked}
    for file in files:
        with contextlib.suppress(OSError):
            for line in Path(file).read_bytes().splitlines():
                words = line.split()
                keys = marked[words.pop(0)] if words and words[0] in marked else known.trusted
                if len(words) >= 3 and not words[0].startswith((b"#", b"@")) and _names(words[0], name):
                    keys.append(b" ".join(words[1:3]))
    return known


def _names(hosts: bytes, name: str) -> bool:
    if hosts.startswith(b"|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts[3:].split(b"|"))
        except ValueError:
            return False
        return hmac.digest(salt, os.fsencode(name), "sha1") == digest
    patterns = os.fsdecode(hosts).lower().split(",")
    hits = [each for each in patterns if _fits(name.lower(), each.removeprefix("!"))]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def _fits(name: str, pattern: str) -> bool:
    # Compiling a pattern for each of a file's thousands of plain names would take longer than the login.
    return matches(name, pattern) if "*" in pattern or "?" in pattern else name == pattern
