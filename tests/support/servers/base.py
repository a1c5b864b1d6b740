"""What servers and proxies share: a port, a wait, and a start that cleans up."""

import os
import socket
import time
from contextlib import suppress

import redis

HOST = "127.0.0.1"


def wait_until(condition, what="the condition", timeout=60):
    """Poll for a true value and return it. A server that cannot answer yet counts as false."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(redis.ConnectionError, redis.TimeoutError):
            if value := condition():
                return value
        time.sleep(0.01)
    raise TimeoutError(f"Waited {timeout} s for {what}")


def reserve_port():
    """A socket that holds a port without listening, so that it refuses connections.

    The server can still bind the port, and nobody else is given it while the server is down.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # On Linux this lets the server bind the same address; on BSD, a narrower one than "any".
    holder.bind((HOST if os.uname().sysname == "Linux" else "", 0))
    return holder


class Fixture:
    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()
