"""A real Redis server of the test's own, on a Unix socket and on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import redis

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")


class RedisServer:
    def __init__(self, *options):
        # A socket's path must be short, which pytest's folders are not.
        self._folder = tempfile.TemporaryDirectory()
        self.socket = Path(self._folder.name, "redis.sock")
        self.url = f"unix://{self.socket}"
        self._options = [*("--port", "0", "--bind", "127.0.0.1", "--save", ""), *options]
        self.start()

    def start(self):
        """Empty, unless a SAVE has left a snapshot."""
        self.socket.unlink(missing_ok=True)
        command = [PROGRAM, "--unixsocket", self.socket, "--dir", self._folder.name, *self._options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None, f"{PROGRAM} did not start"
            with socket.socket(socket.AF_UNIX) as probe:
                if not probe.connect_ex(str(self.socket)):
                    return
            time.sleep(0.01)

    def client(self, **options):
        return redis.Redis(unix_socket_path=str(self.socket), **options)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def paused(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
