"""What `/metrics` tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surestep.server.queue import Queue

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Metrics:
    def __init__(self, queue: Queue, is_ready: Callable[[], bool]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "surestep_responses", "HTTP responses.", ["route", "status"], registry=registry
        )
        self.generations = Counter(
            "surestep_generations", "Requests that reached the model.", ["outcome"], registry=registry
        )
        self.wait_seconds = Histogram(
            "surestep_wait_seconds", "Time spent in the queue.", buckets=_SECONDS, registry=registry
        )
        self.generation_seconds = Histogram(
            "surestep_generation_seconds", "Time spent in the model.", buckets=_SECONDS, registry=registry
        )
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "ready": ("1 while the server takes requests.", is_ready),
            "requests_waiting": ("Requests that wait for the model.", lambda: queue.waiting),
            "requests_admitted": ("Requests that hold a place in the queue.", lambda: queue.admitted),
            "queue_capacity": ("Places in the queue.", lambda: queue.capacity),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"surestep_{name}", text, registry=registry).set_function(read)

    def count_responses(self, app: ASGIApp) -> ASGIApp:
        """Middleware. It labels by route, since clients could invent any number of paths."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def count_and_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = getattr(scope.get("route"), "path", "unknown")
                    self.responses.labels(route, message["status"]).inc()
                await send(message)

            await app(scope, receive, count_and_send)

        return counted
