"""A relay on loopback in front of a test's sshd, which counts bytes and can hold, cut or refuse connections."""

import contextlib
import socket
import threading
from pathlib import Path


class TcpRelay:
    """Serves while it is entered. `flags` lead psync through it.

    `on_data(number)` is called before each piece of that connection is passed on, and may block to hold it.
    """

    def __init__(self, sshd):
        self.carried = []  # bytes in both directions, by connection
        self.refusals = 0  # how many of the next connections are dropped at once
        self.on_data = lambda number: None
        self._sshd = sshd
        self._sockets = []
        self._counting = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self.port = self._listener.getsockname()[1]
        self.flags = [f"--port={port}"]
        with open(sshd.known_hosts, "a") as known:
            known.write(f"[127.0.0.1]:{port} {Path(f'{sshd.host_key}.pub').read_text()}")

    def __enter__(self):
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self.cut()
        for end in (self._listener, *self._sockets):
            end.close()

    @property
    def total(self):
        return sum(self.carried)

    def cut(self):
        _shut(*self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.refusals:
                    self.refusals -= 1
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._sshd.port))
                self._sockets += [near, far]
                self.carried.append(0)
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(*pair, len(self.carried) - 1), daemon=True).start()

    def _carry(self, source, dest, number):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                with self._counting:
                    self.carried[number] += len(data)
                self.on_data(number)
                dest.sendall(data)
        _shut(source, dest)


def _shut(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
