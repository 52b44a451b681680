"""An open-loop HTTP/2 client that never retries. After a GOAWAY it sends new requests on a new connection."""

import asyncio
import time

import hpack
from hyperframe import frame as frames

from .client import NETWORK_DELAY, TIMEOUT, Load, Result

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.is_usable = reader, writer, True
        self.encoder, self.decoder, self.next_id, self.streams = hpack.Encoder(), hpack.Decoder(), 1, {}
        window = frames.WindowUpdateFrame(0, window_increment=2**30)
        writer.write(PREFACE + frames.SettingsFrame(0).serialize() + window.serialize())
        self.reader_task = asyncio.create_task(self._read_frames())

    async def get(self, path):
        """GET `path` and return the body. The write is delayed by NETWORK_DELAY, so it can race with a GOAWAY."""
        stream_id, self.next_id = self.next_id, self.next_id + 2
        fields = [(":method", "GET"), (":scheme", "https"), (":authority", "localhost"), (":path", path)]
        frame = frames.HeadersFrame(stream_id, self.encoder.encode(fields), flags=["END_HEADERS", "END_STREAM"])
        self.streams[stream_id] = (bytearray(), done := asyncio.get_running_loop().create_future())
        asyncio.get_running_loop().call_later(NETWORK_DELAY, self._write, frame.serialize())
        return await done

    def _write(self, data):
        if not self.writer.is_closing():
            self.writer.write(data)

    def _finish_stream(self, stream_id, error=None):
        body, done = self.streams.pop(stream_id, (None, None))
        if done and not done.done():
            done.set_exception(error) if error else done.set_result(bytes(body))

    async def _read_frames(self):
        try:
            while self.is_usable or self.streams:
                frame, length = frames.Frame.parse_frame_header(memoryview(await self.reader.readexactly(9)))
                frame.parse_body(memoryview(await self.reader.readexactly(length)))
                self._handle_frame(frame)
        except OSError, EOFError:
            pass
        self.is_usable = False
        for stream_id in list(self.streams):
            self._finish_stream(stream_id, ConnectionResetError())
        self.writer.transport.abort()

    def _handle_frame(self, frame):
        match frame:
            case frames.SettingsFrame() if "ACK" not in frame.flags:
                self._write(frames.SettingsFrame(0, flags=["ACK"]).serialize())
            case frames.PingFrame() if "ACK" not in frame.flags:
                self._write(frames.PingFrame(0, frame.opaque_data, flags=["ACK"]).serialize())
            case frames.HeadersFrame():
                self.decoder.decode(frame.data)
            case frames.DataFrame() if frame.stream_id in self.streams:
                self.streams[frame.stream_id][0].extend(frame.data)
            case frames.RstStreamFrame():
                self._finish_stream(frame.stream_id, ConnectionRefusedError())
            case frames.GoAwayFrame():
                self.is_usable = False
                for stream_id in [stream_id for stream_id in self.streams if stream_id > frame.last_stream_id]:
                    self._finish_stream(stream_id, ConnectionRefusedError())
        if "END_STREAM" in frame.flags:
            self._finish_stream(frame.stream_id)


class Http2Load(Load):
    """A Load that sends GET requests over HTTP/2. `tls` is the client's SSLContext."""

    _connection = _connect_lock = None

    async def _run(self):
        self._connect_lock = asyncio.Lock()
        self.tls.set_alpn_protocols(["h2"])
        await super()._run()
        if self._connection:
            self._connection.writer.transport.abort()
            await self._connection.reader_task

    async def _send_request(self, index, scheduled_at):
        pid = error = None
        try:
            async with asyncio.timeout(TIMEOUT):
                async with self._connect_lock:
                    if not self._connection or not self._connection.is_usable:
                        reader, writer = await asyncio.open_connection(*self.address, ssl=self.tls)
                        assert writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
                        self._connection = Connection(reader, writer)
                pid = int(await self._connection.get(self.path(index)))
        except (OSError, EOFError, ValueError) as failure:
            error = type(failure).__name__
        self.results.append(Result(scheduled_at, time.monotonic() - scheduled_at, pid, error))


def get_server_options(server_name, pem):
    if server_name == "uvicorn":
        return ["--ssl-certfile", pem, "--ssl-keyfile", pem, "--http", "zttp", "--http2"]
    return ["--certfile", pem, "--keyfile", pem, "--http-protocols", "h2,h1"]
