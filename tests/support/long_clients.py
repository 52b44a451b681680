"""Clients that keep a connection to one worker open, for tests/apps/resource_leaks.py."""

import http.client
import socket
import threading
from contextlib import closing, suppress


class LongClient:
    """Sends one GET and reads the whole response on a thread. For "/", it then idles until the connection closes."""

    def __init__(self, address, path):
        self.path = path
        self.pid = None
        self.outcome = None
        """None while open; "ended" after a clean close by the server, "left" after `close()`, otherwise "aborted"."""
        self.answered = threading.Event()
        self._connection = http.client.HTTPConnection(*address)
        self._socket = self._connection.sock = socket.socket()
        self._socket.setblocking(False)  # the listen queue may be full
        self._socket.connect_ex(address)
        self._socket.settimeout(120)
        self._thread = threading.Thread(target=self._read_response)
        self._thread.start()

    def _read_response(self):
        outcome = "aborted"
        with closing(self._connection), suppress(OSError, ValueError, http.client.HTTPException):
            accept = "text/event-stream" if self.path.startswith("/sse") else "*/*"
            self._connection.request("GET", self.path, headers={"Accept": accept})
            with self._connection.getresponse() as response:
                self.pid = int(response.readline())
                self.answered.set()
                response.read()
            if self.path == "/" and self._connection.sock:
                self._socket.recv(1)
            outcome = "ended"
        self.outcome = self.outcome or outcome
        self.answered.set()

    def close(self):
        self.outcome = self.outcome or "left"
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()


class LongClients(list):
    def __init__(self, server):
        self._server = server

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        for client in self:
            client.close()

    def open(self, path):
        self.append(client := LongClient(self._server.address, path))
        return client

    def open_and_wait(self, path):
        client = self.open(path)
        assert client.answered.wait(40) and client.pid
        return client
