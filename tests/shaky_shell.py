"""A remote shell for `-e` that runs its command here, and harms one stream: `shaky_shell.py PLAN HOST COMMAND`.

PLAN is a file holding `ACTION DIRECTION OFFSET [always]`. The action (cut, stall or flip) strikes the first lane that
has carried OFFSET bytes up or down since its agent's greeting, and PLAN is then removed, unless it says `always`.
Every byte carried is counted in PLAN.bytes, a line for each read.
"""

import os
import sys
import threading

_GREETING = 100  # bytes: more than the marker, so the agent has answered


def main(plan, _host, *command):
    try:
        with open(plan) as file:
            action, direction, offset, *always = file.read().split()
    except FileNotFoundError:
        action, direction, offset, always = "", "", 0, []
    counts = os.open(plan + ".bytes", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    (child_in, up), (down, child_out) = os.pipe(), os.pipe()
    moves = [(os.POSIX_SPAWN_DUP2, child_in, 0), (os.POSIX_SPAWN_DUP2, child_out, 1)]
    child = os.posix_spawnp("sh", ["sh", "-c", " ".join(command)], os.environ, file_actions=moves)
    os.close(child_in)
    os.close(child_out)
    heard, stalled = 0, threading.Event()

    def claim():
        try:
            return always or not os.unlink(plan)
        except FileNotFoundError:
            return False

    def carry(source, dest, name):
        nonlocal heard
        left = int(offset) if name == direction else -1
        while data := os.read(source, 1 << 20):
            if heard > _GREETING:
                if 0 <= left < len(data) and claim():
                    if action == "cut":
                        os.write(dest, data[:left])
                        os._exit(255)
                    if action == "stall":
                        stalled.set()
                    else:
                        data = data[:left] + bytes([data[left] ^ 1 << int(offset) % 8]) + data[left + 1 :]
                left -= len(data)
            heard += len(data) * (name == "down")
            if stalled.is_set():
                continue
            os.write(counts, b"%d\n" % len(data))
            while data:
                data = data[os.write(dest, data) :]

    def carry_up():
        try:
            carry(0, up, "up")
        except BrokenPipeError:
            pass
        finally:
            os.close(up)

    threading.Thread(target=carry_up, daemon=True).start()
    try:
        carry(down, 1, "down")
    except BrokenPipeError:
        os._exit(255)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 255)


if __name__ == "__main__":
    main(*sys.argv[1:])
