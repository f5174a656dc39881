"""The remote shell of a local rsync. It hands its streams and arguments to psync, and exits as psync tells it.

Run as `python -I -S shim.py SOCKET HOST COMMAND...`, once for each process, so it imports next to nothing.
"""

import _socket
import os
import sys


def main() -> int:
    control = _socket.socket(fileno=int(sys.argv[1]))
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1))
    control.sendmsg([b"\0".join(map(os.fsencode, sys.argv[3:]))], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    os.close(0)
    os.close(1)
    return (control.recv(1) or b"\xff")[0]


if __name__ == "__main__":
    os._exit(main())
