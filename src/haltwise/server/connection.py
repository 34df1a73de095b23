"""Closing connections: those that a client holds without using them, and all of them when the server stops."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

#: A client has this long to send a request's headers, and as long to read the response.
CLIENT_SECONDS = 10
MOST_HEADER_BYTES = 2**20


class Connection(HttpToolsProtocol):
    """uvicorn times only the silence after a response, and a single byte ends that timer."""

    deadline_timer: asyncio.TimerHandle | None = None
    #: The bytes that have arrived since a request began, until its headers are complete.
    header_bytes: int | None = None
    #: Whether the server is stopping, so that the next response is this connection's last.
    is_ending = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.deadline_timer:
            self.deadline_timer.cancel()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.header_bytes is not None:
            self.header_bytes += len(data)
            if self.header_bytes > MOST_HEADER_BYTES:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.header_bytes = 0

    def on_headers_complete(self) -> None:
        self.header_bytes = None
        super().on_headers_complete()
        if self.is_ending:
            self.shutdown()

    def shutdown(self) -> None:
        """End after the next response, or when idle for as long as at any other time.

        uvicorn would close an idle connection at once, and so lose a request that is on its way.
        """
        self.is_ending = True
        if self.cycle:
            self.cycle.default_headers = [*self.server_state.default_headers, (b"connection", b"close")]

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._wait()

    def _wait(self) -> None:
        if self.deadline_timer:
            self.deadline_timer.cancel()
        self.deadline_timer = self.loop.call_later(CLIENT_SECONDS, self._expire)

    def _expire(self) -> None:
        is_our_turn = self.cycle and not self.cycle.response_complete and not self.transport.get_write_buffer_size()
        if is_our_turn:
            self._wait()
        else:
            self.transport.abort()  # Closing would wait until the client has read everything.
