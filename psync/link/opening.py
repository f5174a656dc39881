"""The start of a key exchange (RFC 4253, RFC 8731), made without asyncssh so that it can leave before that is imported.

Sent right behind the TCP handshake, it saves two round trips: sshd's own offer would wait for our acknowledgement.
"""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from psync.link.encoding import strings, uint32
from psync.link.route import Route

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

KEX = "curve25519-sha256"
_KEXINIT, _ECDH_INIT = b"\x14", b"\x1e"
_EXTENSIONS = ["ext-info-c", "kex-strict-c-v00@openssh.com"]

# What may be offered before asyncssh can be asked what it has.
_CIPHERS = ("aes128-gcm@", "aes256-gcm@", "aes128-ctr", "aes192-ctr", "aes256-ctr", "chacha20-poly1305@")
_MACS = ("hmac-sha2-256", "hmac-sha2-512")
_KEY_TYPES = {
    "rsa-sha2-512": b"ssh-rsa",
    "rsa-sha2-256": b"ssh-rsa",
    **{name: name.encode() for name in ("ssh-ed25519", *(f"ecdsa-sha2-nistp{bits}" for bits in (256, 384, 521)))},
}


class WrongGuess(Exception):
    """The server did not take an exchange that was begun without waiting for its offer."""


@dataclass(frozen=True)
class Opening:
    host_key_algorithms: list[str]
    ciphers: list[str]
    macs: list[str]
    offer: bytes  # the KEXINIT message, which the exchange's hash covers
    private: "X25519PrivateKey" = field(repr=False)

    def packets(self) -> bytes:
        return _packet(self.offer) + _packet(_ECDH_INIT + strings(self.private.public_key().public_bytes_raw()))


def prepare(route: Route) -> Opening | None:
    """None unless this exchange is the one that a server which has it would agree on anyway."""
    settings = route.settings
    preferred = next((name for name in settings.names("kexalgorithms") if not name.startswith("sntrup")), None)
    known_types = {line.split()[0] for line in route.host_keys.trusted}
    algorithms = [name for name in settings.names("hostkeyalgorithms") if _KEY_TYPES.get(name) in known_types]
    ciphers = [name for name in settings.ciphers() if name.startswith(_CIPHERS)]
    macs = [name for name in settings.names("macs") if name.startswith(_MACS)]
    if not route.may_guess or (route.early_kex or preferred) != KEX or route.host_keys.authorities:
        return None
    if not (algorithms and ciphers and macs):
        return None

    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    lists = [[KEX, *_EXTENSIONS], algorithms, ciphers, ciphers, macs, macs, ["none"], ["none"], [], []]
    offer = _KEXINIT + os.urandom(16) + strings(*(",".join(names).encode() for names in lists)) + b"\0" + uint32(0)
    return Opening(algorithms, ciphers, macs, offer, X25519PrivateKey.generate())


def _packet(message: bytes) -> bytes:
    padding = 4 + -(len(message) + 9) % 8
    return strings(bytes([padding]) + message + bytes(padding))
