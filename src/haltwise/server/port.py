"""The port that the server listens on, and how a new server takes it over without losing a request.

The listening socket itself is passed to the new process, so the connections that wait in its backlog stay there. With
SO_REUSEPORT each process would have a backlog of its own, which is reset when that process closes it.
"""

import asyncio
import os
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from haltwise.inference.errors import HaltwiseError

#: The running server has this long to pass its socket on.
HANDOVER_SECONDS = 30
#: The messages between two servers. The new one opens with `KEYED` or `KEYLESS`.
KEYED, KEYLESS, READY, NEEDS_KEY, TOO_LATE = b"k", b"-", b"1", b"n", b"0"
#: A peer's process, user and group, as SO_PEERCRED gives them.
CREDENTIALS = struct.Struct("iII")


@dataclass
class Port:
    listener: socket.socket
    #: A Unix socket that is named after the address, on which a later server asks for both. It needs --take-over.
    control: socket.socket | None = None
    #: The connection to the server that had the port before, which answers until `announce` is called.
    predecessor: socket.socket | None = None
    has_key: bool = False

    @classmethod
    def open(cls, host: str, port: int, takes_over: bool, has_key: bool = False) -> Self:
        """Listen on that address. A server that `takes_over` shares the socket of one there, and offers it in turn."""
        if takes_over and sys.platform != "linux":
            raise HaltwiseError("--take-over needs Linux. Start on another --port, and switch your proxy to it.")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            if takes_over:
                address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
                with suppress(ConnectionRefusedError):
                    return cls._taken(_control_name(address), has_key)
            listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            advice = "stop the server there" if takes_over else "pass --take-over to replace a haltwise server"
            raise HaltwiseError(
                f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port, or {advice}. Only a "
                "server of your own that was itself started with --take-over can be replaced."
            ) from error
        # asyncio does this only for sockets that it made. Without it, a response waits 40 ms for its header's receipt.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):  # A sandbox may forbid Unix sockets, and serving needs none.
            if takes_over:
                control = socket.create_server(_control_name(listener.getsockname()), family=socket.AF_UNIX)
                return cls(listener, control, has_key=has_key)
        return cls(listener)

    @classmethod
    def _taken(cls, name: str, has_key: bool) -> Self:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(HANDOVER_SECONDS)
            peer.connect(name)
            if not _is_same_user(peer):
                raise PermissionError("the server there is another user's")
            reply, descriptors = b"", list[int]()
            with suppress(ConnectionError):
                peer.sendall(KEYED if has_key else KEYLESS)
                reply, descriptors, _, _ = socket.recv_fds(peer, 1, 2)
            if reply == NEEDS_KEY:
                raise HaltwiseError(
                    "The server on this port has an API key, but this one has none. Pass --api-key or set "
                    "HALTWISE_API_KEY. To serve without a key, stop that server first."
                )
            if len(descriptors) != 2:
                raise ConnectionResetError("the server there did not pass its socket on")
            return cls(socket.socket(fileno=descriptors[0]), socket.socket(fileno=descriptors[1]), peer.dup(), has_key)

    def announce(self) -> bool:
        """Tell the server that had the port that this one answers now. Gives False if another new server was first."""
        if self.predecessor:
            with self.predecessor:
                self.predecessor.setblocking(False)
                with suppress(OSError):
                    if self.predecessor.recv(1) == TOO_LATE:
                        return False
                with suppress(OSError):  # It may have stopped meanwhile.
                    self.predecessor.sendall(READY)
        return True

    async def handed_over(self) -> None:
        """Pass the port to each new server that asks, and return once one of them answers requests."""
        assert self.control is not None
        loop = asyncio.get_running_loop()
        replaced = asyncio.Event()
        self.control.setblocking(False)

        async def accept(control: socket.socket) -> None:
            while True:
                try:
                    peer, _ = await loop.sock_accept(control)
                except OSError:  # As when a flood of clients has taken every file descriptor.
                    await asyncio.sleep(1)
                else:  # Each has a task, so that one that stalls holds up no other.
                    tasks.append(group.create_task(self._offer(peer, control, replaced)))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(accept(self.control))]
            await replaced.wait()
            for task in tasks:
                task.cancel()

    async def _offer(self, peer: socket.socket, control: socket.socket, replaced: asyncio.Event) -> None:
        """Pass the port to a new server if it may have it, and set `replaced` once that answers requests."""
        loop = asyncio.get_running_loop()
        with peer, suppress(OSError):
            if not _is_same_user(peer):
                return
            if await loop.sock_recv(peer, 1) != KEYED and self.has_key:
                peer.sendall(NEEDS_KEY)
                return
            socket.send_fds(peer, [READY], [self.listener.fileno(), control.fileno()])
            try:
                if await loop.sock_recv(peer, 1):
                    replaced.set()
            except asyncio.CancelledError:
                if replaced.is_set():  # Otherwise two new servers would share the port.
                    peer.sendall(TOO_LATE)
                raise


def _control_name(address: tuple[object, ...]) -> str:
    """Name the control socket in the abstract namespace, where it leaves no file and is as visible as the port."""
    return f"\0haltwise-{address[0]}-{address[1]}"


def _is_same_user(peer: socket.socket) -> bool:
    _, user, _ = CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(user == os.geteuid())
