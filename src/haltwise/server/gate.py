"""What stands before the routes: the key, the limits, and the counts of what was let in."""

import asyncio
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from haltwise.server.metrics import Metrics
from haltwise.server.schemas import Refusal

OPEN_ROUTES = ("/health", "/ping")
#: A request holds its place while its body arrives, so that may take this many seconds.
BODY_SECONDS = 30
#: The bodies that are held at once may have this many bytes, or twice those that one may have.
HELD_BYTES = 128_000_000


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    #: In one request: texts, images or documents.
    inputs: int
    #: Requests that have been let in and not yet answered.
    requests: int
    #: That the model would read of one request.
    tokens: int = 2**18
    #: For one call of the function that a student defers to.
    function_seconds: float = 60


def refusing(refusal: Refusal) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(refusal.body, refusal.status, headers)


class Gate:
    def __init__(self, app: ASGIApp, limits: Limits, api_key: str | None, metrics: Metrics) -> None:
        self.app = app
        self.limits = limits
        self.api_key = api_key
        self.metrics = metrics
        self.admitted = 0
        self.held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_ROUTES:
            await self.app(scope, receive, send)
            return
        try:
            self._check(scope)
            await (self._admit if scope["method"] == "POST" else self.app)(scope, receive, send)
        except Refusal as refusal:
            self.metrics.failures.labels(refusal.status).inc()
            await refusing(refusal)(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (
                scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
            ):
                raise Refusal(
                    401, "Unauthorized", "Expected the header Authorization: Bearer KEY, with the server's key."
                )
        self._check_size(int(headers.get("content-length", 0)))
        if scope["method"] == "POST" and self.admitted >= self.limits.requests:
            raise Refusal(429, "Overloaded", f"{self.admitted} requests are waiting already. Try again later.")

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            raise Refusal(
                413,
                "Validation",
                f"Expected a body of at most {self.limits.body_bytes:,} bytes. Send less, or raise --max-body-mb.",
            )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        self.metrics.requests.inc()
        self.admitted += 1
        body = bytearray()

        async def counted(message: Message) -> None:
            if message.get("status") == 200:
                self.metrics.latency.observe(time.perf_counter() - start)
            elif "status" in message:
                self.metrics.failures.labels(message["status"]).inc()
            await send(message)

        try:
            unread = [await self._body(receive, body)]

            async def again() -> Message:
                return unread.pop() if unread else await receive()

            if unread[0]["type"] == "http.request":
                await self.app(scope, again, counted)
        finally:
            self.admitted -= 1
            self.held_bytes -= len(body)

    async def _body(self, receive: Receive, body: bytearray) -> Message:
        """Read the `body`, and give all of it as one message, or else the news that the client has gone."""
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self.held_bytes += len(message.get("body", b""))
                    self._check_size(len(body))
                    if self.held_bytes > max(HELD_BYTES, 2 * self.limits.body_bytes):
                        raise Refusal(429, "Overloaded", "Too many large requests are waiting. Try again later.")
                    if not message.get("more_body"):
                        return {"type": "http.request", "body": bytes(body)}
        except TimeoutError:
            raise Refusal(408, "Validation", f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        return message
