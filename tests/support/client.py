"""An open-loop HTTP client that never retries. Any outcome but a complete 200 response counts as lost."""

import asyncio
import bisect
import ssl
import threading
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass

NETWORK_DELAY = 0.002  # seconds of simulated latency between selecting a connection and writing to it
IDLE_TIMEOUT = 1.0  # seconds after which an idle keep-alive connection is closed
TIMEOUT = 30.0
MAX_CONCURRENCY = 1000  # concurrent connections that fit in every server's listen backlog


@dataclass
class Result:
    scheduled_at: float
    latency: float
    """Seconds since `scheduled_at`, not since the request was sent."""
    pid: int | None
    error: str | None


def create_certificate(directory):
    """Write a loopback key and certificate to `directory`. Return the PEM path and a client context that trusts it."""
    import trustme

    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := directory / "cert.pem")
    return pem, context


async def read_response(reader):
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "content-length" in headers:
        body = await reader.readexactly(int(headers["content-length"]))
    elif "chunked" in headers.get("transfer-encoding", ""):
        body = b""
        while size := int(await reader.readuntil(b"\r\n"), 16):
            body += (await reader.readexactly(size + 2))[:-2]
        await reader.readexactly(2)
    else:
        body, headers["connection"] = await reader.read(), "close"
    is_reusable = status.startswith("http/1.1") and headers.get("connection") != "close"
    return int(status.split()[1]), body, is_reusable


class Load:
    """Sends `rate` POST requests per second from a thread, until the `with` block exits or `seconds` have elapsed.

    The app must respond with its pid. `path` may be a function of the request index. Requests beyond `max_concurrency`
    are queued here: on a busy machine, sync workers can fall behind until the kernel drops connections.
    """

    def __init__(self, address, rate=500, seconds=120.0, path="/", keep_alive=True, tls=None, max_concurrency=None):
        self.address, self.rate, self.seconds, self.keep_alive, self.tls = address, rate, seconds, keep_alive, tls
        self.path = path if callable(path) else lambda index: path
        self._semaphore = asyncio.Semaphore(max_concurrency) if max_concurrency else nullcontext()
        self.results = []
        self.send_every_nth = 1
        """Only every nth scheduled request is sent. May be changed while the load runs."""
        self.started_at = time.monotonic()
        self._idle_connections = []
        self._should_stop = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc):
        self._should_stop = True
        self._thread.join()

    def run(self):
        self._thread.start()
        self._thread.join()
        return self

    @property
    def lost(self):
        return Counter(result.error for result in list(self.results) if result.error)

    @property
    def pids(self):
        return {result.pid for result in list(self.results) if result.pid}

    def get_percentile(self, fraction):
        latencies = sorted(result.latency for result in self.results)
        return latencies[int(fraction * (len(latencies) - 1))]

    async def _run(self):
        self.started_at = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for index in range(int(self.rate * self.seconds)):
                scheduled_at = self.started_at + index / self.rate
                await asyncio.sleep(scheduled_at - time.monotonic())
                if self._should_stop:
                    break
                if index % self.send_every_nth == 0:
                    tasks.create_task(self._send_request(index, scheduled_at))
        for _, writer, _ in self._idle_connections:
            writer.transport.abort()
        await asyncio.sleep(0)

    async def _acquire_connection(self):
        while self._idle_connections and time.monotonic() - self._idle_connections[0][2] > IDLE_TIMEOUT:
            _, writer, _ = self._idle_connections.pop(0)
            writer.transport.abort()
        while self._idle_connections:
            reader, writer, _ = self._idle_connections.pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.transport.abort()
        if isinstance(self.address, str):
            return await asyncio.open_unix_connection(self.address)
        return await asyncio.open_connection(*self.address, ssl=self.tls)

    async def _send_request(self, index, scheduled_at):
        writer = pid = error = None
        is_reusable, close_header = False, "" if self.keep_alive else "Connection: close\r\n"
        try:
            async with self._semaphore, asyncio.timeout(TIMEOUT):
                reader, writer = await self._acquire_connection()
                await asyncio.sleep(NETWORK_DELAY)
                head = f"POST {self.path(index)} HTTP/1.1\r\nHost: localhost\r\n{close_header}Content-Length: 2\r\n\r\n"
                writer.write(head.encode() + b"hi")
                last_used_at = time.monotonic()  # not at response time: the server's idle timer may start earlier
                status, body, is_reusable = await read_response(reader)
            if status == 200:
                pid = int(body)
            else:
                error = f"status {status}"
        except (OSError, EOFError, ValueError) as failure:
            error = type(failure).__name__
        self.results.append(Result(scheduled_at, time.monotonic() - scheduled_at, pid, error))
        if is_reusable and self.keep_alive:
            bisect.insort(self._idle_connections, (reader, writer, last_used_at), key=lambda idle: idle[2])
        elif writer:
            writer.transport.abort()
