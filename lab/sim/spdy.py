"""Just enough SPDY/3.1 to answer one exec. The real CLI tries it first, and takes a refusal as final."""

import asyncio
import struct
import zlib

from aiohttp import web

SYN_STREAM, SYN_REPLY, CONTROL, FIN = 1, 2, 0x8003, 1 << 24
SWITCH = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
    b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n"
)


class Exec(asyncio.Protocol):
    """Takes over the request's connection until the client closes it."""

    def __init__(self, request: web.BaseRequest, stdout: bytes, result: bytes) -> None:
        assert request.transport
        self.closed = asyncio.Event()
        self._transport, self._http = request.transport, request.protocol
        # Clients open their streams in this order, which spares us reading the compressed headers.
        streams = {"input": b"", "output": stdout, "error": b""}
        self._payloads = [result, *(data for name, data in streams.items() if name in request.query)]
        self._ids: list[int] = []
        self._buffer = b""
        self._deflate = zlib.compressobj()
        self._transport.set_protocol(self)
        self._transport.write(SWITCH)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= 8 + (length := int.from_bytes(self._buffer[5:8])):
            frame, self._buffer = self._buffer[: 8 + length], self._buffer[8 + length :]
            if frame.startswith(struct.pack("!HH", CONTROL, SYN_STREAM)):
                self._accept(int.from_bytes(frame[8:12]))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._http.connection_lost(exc)

    def _accept(self, stream: int) -> None:
        no_headers = self._deflate.compress(bytes(4)) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        self._transport.write(
            struct.pack("!HHII", CONTROL, SYN_REPLY, 4 + len(no_headers), stream) + no_headers
        )
        self._ids.append(stream)
        if len(self._ids) == len(self._payloads):
            for opened, payload in zip(self._ids, self._payloads, strict=True):
                self._transport.write(struct.pack("!II", opened, FIN | len(payload)) + payload)
