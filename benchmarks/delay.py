"""A loopback relay in front of the lab's sshd that adds a round-trip time."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from lab.harness import Data
from lab.hosts import Host


@contextlib.contextmanager
def delayed(host: Host, seconds: float) -> Iterator[Data]:
    """Gives the host data that sends SSH through the relay."""
    port, loop = int(str(host.ssh_data["ssh_port"])), asyncio.new_event_loop()

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                loop.call_later(seconds / 2, sink.write, data)
        loop.call_later(seconds, sink.close)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(accept, "127.0.0.1", 0))
    relay = server.sockets[0].getsockname()[1]
    known_hosts = host.folder / "known_hosts_of_relay"
    known_hosts.write_text(
        Path(str(host.ssh_data["ssh_known_hosts_file"])).read_text().replace(f"]:{port}", f"]:{relay}")
    )
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield {"ssh_port": relay, "ssh_known_hosts_file": str(known_hosts)}
    finally:
        loop.call_soon_threadsafe(server.close)
