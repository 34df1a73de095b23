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
#: A peer's process, user and group, as SO_PEERCRED gives them.
CREDENTIALS = struct.Struct("iII")


@dataclass
class Port:
    listener: socket.socket
    #: A Unix socket that is named after the address, on which a later server asks for both. Only Linux has one.
    control: socket.socket | None = None
    #: The connection to the server that had the port before, which answers until `announce` is called.
    predecessor: socket.socket | None = None

    @classmethod
    def open(cls, host: str, port: int, takes_over: bool) -> Self:
        """Listen on that address or, if this server `takes_over` and another is there, share the other's socket."""
        if takes_over and sys.platform != "linux":
            raise HaltwiseError("--take-over needs Linux. Start on another --port, and switch your proxy to it.")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            if takes_over:
                address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
                with suppress(ConnectionRefusedError):
                    return cls._taken(_control_name(address))
            listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            raise HaltwiseError(
                f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port, or replace a haltwise "
                "server of your own with --take-over."
            ) from error
        # asyncio does this only for sockets that it made. Without it, a response waits 40 ms for its header's receipt.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):  # A sandbox may forbid Unix sockets, and serving needs none.
            if sys.platform == "linux":
                return cls(listener, socket.create_server(_control_name(listener.getsockname()), family=socket.AF_UNIX))
        return cls(listener)

    @classmethod
    def _taken(cls, name: str) -> Self:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(HANDOVER_SECONDS)
            peer.connect(name)
            if not _is_same_user(peer):
                raise PermissionError("the server there is another user's")
            _, descriptors, _, _ = socket.recv_fds(peer, 1, 2)
            if len(descriptors) != 2:
                raise ConnectionResetError("the server there did not pass its socket on")
            return cls(socket.socket(fileno=descriptors[0]), socket.socket(fileno=descriptors[1]), peer.dup())

    def announce(self) -> None:
        """Tell the server that had the port that this one answers now."""
        if self.predecessor:
            with self.predecessor, suppress(OSError):  # It may have stopped meanwhile.
                self.predecessor.sendall(b"1")

    async def handed_over(self) -> None:
        """Pass the port to each new server that asks, and return once one of them answers requests."""
        assert self.control is not None
        loop = asyncio.get_running_loop()
        self.control.setblocking(False)
        while True:
            try:
                peer, _ = await loop.sock_accept(self.control)
            except OSError:  # As when a flood of clients has taken every file descriptor.
                await asyncio.sleep(1)
                continue
            with peer, suppress(OSError):
                if _is_same_user(peer):
                    socket.send_fds(peer, [b"1"], [self.listener.fileno(), self.control.fileno()])
                    if await loop.sock_recv(peer, 1):
                        return


def _control_name(address: tuple[object, ...]) -> str:
    """Name the control socket in the abstract namespace, where it leaves no file and is as visible as the port."""
    return f"\0haltwise-{address[0]}-{address[1]}"


def _is_same_user(peer: socket.socket) -> bool:
    _, user, _ = CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(user == os.geteuid())
