"""The server's threads, from its start to its end."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from surestep.errors import SurestepError
from surestep.server.app import build_app
from surestep.server.model import Backend
from surestep.server.service import Service
from surestep.server.settings import Settings


class Server:
    def __init__(self, backend: Backend, settings: Settings, listener: socket.socket) -> None:
        self.service = Service(backend, settings, self._close_connections)
        self._listener = listener
        # Without a config of its own, uvicorn logs as the rest of the program does.
        self._http = uvicorn.Server(uvicorn.Config(build_app(self.service), log_config=None, lifespan="on"))

    def run(self, on_ready: Callable[[], None]) -> None:
        """Return once `service.stop` has drained the queue.

        The model loads, warms up and runs on this thread: CUDA's libraries keep state for each thread, and
        only the main one can be interrupted.
        """
        service = self.service
        answering = threading.Thread(target=self._answer, name="http", daemon=True)
        answering.start()
        try:
            service.start()
            for _ in range(service.backend.concurrency - 1):
                threading.Thread(target=service.work, daemon=True).start()
            on_ready()
            service.work()
        except Exception:
            service.stop()
            answering.join()
            raise
        finally:
            service.backend.stop()
        if service.failure:
            raise service.failure
        if service.state != "stopping":
            raise SurestepError("the HTTP server failed")

    def _answer(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self.service.queue.close()

    def _close_connections(self) -> None:
        self._http.should_exit = True

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        def stop(number: int, _: FrameType | None) -> None:
            if self.service.state == "ready":
                self.service.stop()
            elif self.service.state == "loading" or number == signal.SIGINT:
                raise SystemExit(128 + number)

        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
