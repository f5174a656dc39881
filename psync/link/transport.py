"""SSH's transport layer: asyncssh's key exchange and ciphers. Every use of asyncssh's private names is in this file.

Logins and channels are built on it by psync, because asyncssh's own wait for a reply at every step and copy each byte
many times. For the same reason, channel data under AES-GCM is sealed and opened here.
"""

import asyncio
import contextlib
import ctypes.util
import os
import struct
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from psync.link.encoding import strings, uint32
from psync.link.opening import Opening


@contextlib.contextmanager
def _without_optional_libraries() -> Iterator[None]:
    """asyncssh's search for these runs the compiler and the linker, for 0.2 s. What they add, ssh can do."""
    find = ctypes.util.find_library
    ctypes.util.find_library = lambda name: None if "oqs" in name or "nettle" in name else find(name)
    try:
        yield
    finally:
        ctypes.util.find_library = find


with warnings.catch_warnings(), _without_optional_libraries():
    warnings.simplefilter("ignore")  # about old ciphers; cron would mail it
    import asyncssh as asyncssh
    import asyncssh.encryption
    import asyncssh.kex
    import asyncssh.mac
    import asyncssh.public_key

ALGORITHMS = {
    "kex": asyncssh.kex.get_kex_algs(),
    "cipher": asyncssh.encryption.get_encryption_algs(),
    "mac": asyncssh.mac.get_mac_algs(),
    "key": asyncssh.public_key.get_public_key_algs() + asyncssh.public_key.get_certificate_algs(),
}

MAX_DATA = 128 * 1024  # in one packet, either way
_MAX_PACKET = 256 * 1024
_BUFFER = 4 * _MAX_PACKET
_TAG = 16
_MAX_PADDING = 19
_SERVICE_ACCEPT, _KEX_INIT, _AUTH_FAILURE, _AUTH_SUCCESS, _AUTH_LAST = 6, 30, 51, 52, 79
_GLOBAL_REQUEST, _OPENED, _REFUSED, _WINDOW_ADJUST, _DATA = 80, 91, 92, 93, 94
_HOST_KEYS_NOTICE = bytes([_GLOBAL_REQUEST]) + strings(b"hostkeys-00@openssh.com") + b"\0"
_HEAD = struct.Struct(">BBII")  # padding length, type, channel, then a length or a window's growth
_LENGTH = struct.Struct(">I")
_NONCE = struct.Struct(">4sQ")
_COUNTER_MASK = (1 << 64) - 1


class Listener(Protocol):
    def packet_received(self, kind: int, body: bytes) -> None:
        """A message of the login, or about a channel. May raise ValueError if it is malformed."""

    def data_received(self, channel: int, data: bytes) -> None: ...

    def window_grew(self, channel: int, count: int) -> None: ...

    def writable(self) -> None:
        """`can_send` may be true again."""

    def lost(self, error: Exception | None) -> None: ...


class _Relay:
    """Stands in asyncssh's tables for each of our channels, and for the login."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def process_packet(self, kind: int, _sequence: int, packet: Any) -> bool:
        self._listener.packet_received(kind, packet.get_full_payload()[1:])
        return True

    def _ignore(self, *_: object) -> None:
        pass

    log_received_packet = process_connection_close = close = auth_succeeded = cancel = _ignore


class Transport(asyncssh.SSHClientConnection):
    """The caller has sent our version line already, so that the server's answer travels while asyncssh is imported."""

    def __init__(
        self, options: asyncssh.SSHClientConnectionOptions, listener: Listener, kex: str | None, opening: Opening | None
    ) -> None:
        """`kex`, if given, is the only key exchange in `options`, and is begun without waiting for the server.

        With an `opening`, the caller has begun it already.
        """
        super().__init__(asyncio.get_running_loop(), options)
        self._listener = listener
        self._auth = self._relay = cast(Any, _Relay(listener))
        self._early_name = kex
        self._opening = opening
        self._early_kex: Any = None
        self.kex_name = ""
        self._paused = False
        self._holders: set[int] = set()
        self._padding = os.urandom(_MAX_PADDING)  # under GCM it need not differ between packets
        self._ciphers: dict[bytes, AESGCM] = {}
        self._plain = memoryview(bytearray(_BUFFER))
        self._scratch = memoryview(bytearray(MAX_DATA + 64))
        self.on_keys: Callable[[], None] = lambda: None

    # What the layers above call.

    @property
    def session_id(self) -> bytes:
        return self._session_id

    @property
    def server_signature_algorithms(self) -> set[bytes]:
        return self._server_sig_algs

    @property
    def is_openssh(self) -> bool:
        return self._server_version.startswith(b"SSH-2.0-OpenSSH_")

    @property
    def can_send(self) -> bool:
        """Whether channel data would go straight to the socket."""
        return self._kex_complete and not self._paused and self._transport is not None

    def hold(self, channel: int, held: bool) -> None:
        """Stop reading the socket while any channel asks for that."""
        before = bool(self._holders)
        (self._holders.add if held else self._holders.discard)(channel)
        if self._transport and before != bool(self._holders):
            (self._transport.resume_reading if before else self._transport.pause_reading)()

    async def bind_agent(self, agent: asyncssh.SSHAgentClient) -> bytes | None:
        """Tell the agent where its keys are going; returns the host key if signatures may name it."""
        await self._bind_agent(agent)
        return self.get_pubkey_hostbound_key()

    def add(self, channel: int) -> None:
        self._channels[channel] = self._relay

    def remove(self, channel: int) -> None:
        self._channels.pop(channel, None)

    def send(self, kind: int, body: bytes) -> None:
        """asyncssh would hold a channel's message back until the login is done; the caller knows better."""
        complete, self._auth_complete = self._auth_complete, self._auth_complete or kind > _AUTH_LAST
        try:
            self.send_packet(kind, body)
        finally:
            self._auth_complete = complete

    def send_data(self, channel: int, data: memoryview, step: int) -> None:
        """Send `data` in packets of `step` bytes. Only while `can_send`."""
        cipher = self._gcm(self._send_encryption)
        if cipher is None or self._transport is None:
            for start in range(0, len(data), step):
                self.send_packet(_DATA, uint32(channel), strings(data[start : start + step].tobytes()))
            return
        seal, scratch = self._aead(cipher).encrypt_into, self._scratch
        fixed, counter = _NONCE.unpack(cipher._iv)
        packets = -(-len(data) // step)
        out = memoryview(bytearray(len(data) + packets * (4 + _HEAD.size + _MAX_PADDING + _TAG)))
        at = 0
        for start in range(0, len(data), step):
            piece = data[start : start + step]
            end = _HEAD.size + len(piece)
            pad = 4 + -(end + 4) % 16
            _HEAD.pack_into(scratch, 0, pad, _DATA, channel, len(piece))
            scratch[_HEAD.size : end] = piece
            scratch[end : end + _MAX_PADDING] = self._padding
            out[at : at + 4] = length = _LENGTH.pack(end + pad)
            following = at + 4 + end + pad + _TAG
            seal(_NONCE.pack(fixed, counter), scratch[: end + pad], length, out[at + 4 : following])
            counter, at = (counter + 1) & _COUNTER_MASK, following
        cipher._iv = _NONCE.pack(fixed, counter)
        self._send_seq = (self._send_seq + packets) & 0xFFFFFFFF
        self._rekey_bytes_sent += at
        self._rekey_packets_sent += packets
        self._transport.write(out[:at])
        self._check_rekey()

    # What asyncssh and the event loop call.

    def _send_version(self) -> None:
        self._client_version = b"SSH-2.0-" + self._version
        if not self._early_name:
            return
        kex: Any = asyncssh.kex.get_kex(self, self._early_name.encode())
        if self._opening:
            self._client_kexinit, self._send_seq = self._opening.offer, 2
            self._rekey_time = time.monotonic() + self._rekey_seconds
            kex._priv._priv_key = self._opening.private
            kex._client_pub = kex._priv.get_public()
        else:
            self._send_kexinit()
            kex._send_init()
        self._early_kex = kex

    def _send_kexinit(self) -> None:
        if not self._early_kex:
            super()._send_kexinit()

    def send_packet(self, pkttype: int, *args: bytes, handler: Any = None) -> None:
        if pkttype == _KEX_INIT and self._early_kex:  # asyncssh begins the exchange that is under way already
            self._kex, self._early_kex = self._early_kex, None
        else:
            super().send_packet(pkttype, *args, handler=handler)
        if pkttype == _KEX_INIT and self._kex:
            self.kex_name = self._kex.algorithm.decode()

    def send_service_request(self, service: bytes) -> None:
        super().send_service_request(service)
        self.on_keys()

    def try_next_auth(self, *, next_method: bool = False) -> None:
        self._listener.packet_received(_SERVICE_ACCEPT, b"")

    def process_packet(self, pkttype: int, pktid: int, packet: Any) -> Any:
        if pkttype == _GLOBAL_REQUEST and packet.get_full_payload().startswith(_HOST_KEYS_NOTICE):
            return True  # asyncssh would start a task for it, which a quick close leaves to warn
        ours = pkttype in (_AUTH_FAILURE, _OPENED, _REFUSED)
        result = ours or super().process_packet(pkttype, pktid, packet)
        if ours or pkttype == _AUTH_SUCCESS:
            self._relay.process_packet(pkttype, pktid, packet)
        return result

    def _send_deferred_packets(self) -> None:
        super()._send_deferred_packets()
        self._loop.call_soon(self._listener.writable)  # new keys are in use

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._listener.writable()

    def _cleanup(self, exc: Exception | None) -> None:
        super()._cleanup(exc)
        self._listener.lost(exc)

    def take(self, buffer: memoryview) -> int:
        """Handle the whole packets at the start of `buffer`, and return their length."""
        at = 0
        try:
            while at < len(buffer) and self._transport:
                cipher = self._gcm(self._recv_encryption)
                if not cipher or self._inpbuf or self._kexinit_received or self._recv_handler != self._recv_pkthdr:
                    self.data_received(buffer[at:].tobytes())
                    return len(buffer)
                used, other = self._open_data(cipher, buffer[at:])
                at += used + other
                if not other:
                    break
                self.data_received(buffer[at - other : at].tobytes())
        except InvalidTag:
            self._force_close(asyncssh.MACError("a packet was damaged on its way"))
        except Exception:
            self.internal_error()
        return at if self._transport else len(buffer)

    def _open_data(self, cipher: Any, buffer: memoryview) -> tuple[int, int]:
        """Deliver a run of data and window packets. Returns their length, and that of the next packet if whole."""
        unseal, plain = self._aead(cipher).decrypt_into, self._plain
        fixed, counter = _NONCE.unpack(cipher._iv)
        pieces: dict[int, list[memoryview]] = {}
        grants: dict[int, int] = {}
        at = other = packets = 0
        while at + 4 <= len(buffer):
            (length,) = _LENGTH.unpack_from(buffer, at)
            if not 16 <= length <= _MAX_PACKET:
                raise asyncssh.ProtocolError("a packet has an impossible length")
            end = at + 4 + length + _TAG
            if end > len(buffer):
                break
            nonce = _NONCE.pack(fixed, (counter + packets) & _COUNTER_MASK)
            unseal(nonce, buffer[at + 4 : end], buffer[at : at + 4], plain[at : at + length])
            pad, kind, channel, size = _HEAD.unpack_from(plain, at)
            if kind == _DATA and _HEAD.size + size + pad == length:
                pieces.setdefault(channel, []).append(plain[at + _HEAD.size : at + _HEAD.size + size])
            elif kind == _WINDOW_ADJUST and _HEAD.size + pad == length:
                grants[channel] = grants.get(channel, 0) + size
            else:
                other = end - at
                break
            at, packets = end, packets + 1
        if packets:
            cipher._iv = _NONCE.pack(fixed, (counter + packets) & _COUNTER_MASK)
            self._recv_seq = (self._recv_seq + packets) & 0xFFFFFFFF
            self._rekey_bytes_recv += at
            self._rekey_packets_recv += packets
            if self._keepalive_interval:
                self._reset_keepalive_timer()
            self._check_rekey()
            for channel, count in grants.items():
                self._listener.window_grew(channel, count)
            for channel, views in pieces.items():
                self._listener.data_received(channel, b"".join(views))
        return at, other

    def _gcm(self, encryption: object) -> Any:
        """The key and nonce of one direction, if it can take the fast path."""
        fast = self._auth_complete and isinstance(encryption, asyncssh.encryption.GCMEncryption)
        return cast(Any, encryption)._cipher if fast else None

    def _aead(self, cipher: Any) -> AESGCM:
        if cipher._key not in self._ciphers:
            if len(self._ciphers) > 1:  # new keys
                self._ciphers.clear()
            self._ciphers[cipher._key] = AESGCM(cipher._key)
        return self._ciphers[cipher._key]


class Socket(asyncio.BufferedProtocol):
    """Reads into one buffer, where packets are decrypted without being copied first."""

    def __init__(self, transport: Transport, on_read: Callable[[], None]) -> None:
        self._on_read = on_read
        self._ssh = transport
        self._buffer = memoryview(bytearray(_BUFFER))
        self._filled = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._ssh.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ssh.connection_lost(exc)

    def pause_writing(self) -> None:
        self._ssh.pause_writing()

    def resume_writing(self) -> None:
        self._ssh.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._on_read()
        end = self._filled + nbytes
        used = self._ssh.take(self._buffer[:end])
        self._filled = end - used
        if used:
            self._buffer[: self._filled] = self._buffer[used:end]
