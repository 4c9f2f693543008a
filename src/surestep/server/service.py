"""What the routes share: the model, its state and its queue, and the loop that runs the queue."""

import logging
import time
from collections.abc import Callable

from surestep.generation.messages import RequestError, shorten
from surestep.server import errors
from surestep.server.errors import ApiError, unavailable
from surestep.server.metrics import Metrics
from surestep.server.model import Backend, GpuLostError, ModelInfo, Output
from surestep.server.queue import AbandonedError, Queue, Task
from surestep.server.settings import Settings

log = logging.getLogger("surestep.server")


class Service:
    # From the warm-up.
    info: ModelInfo

    def __init__(self, backend: Backend, settings: Settings, on_stop: Callable[[], None]) -> None:
        self.backend, self.settings, self._on_stop = backend, settings, on_stop
        self.state = "loading"
        self.failure: GpuLostError | None = None
        self.queue = Queue(settings.queue_capacity)
        self.metrics = Metrics(self.queue, lambda: self.state == "ready")

    def start(self) -> None:
        self.info = self.backend.start(self.settings.defaults)
        self.state = "ready"

    def stop(self) -> None:
        """Take no more requests. Those that clients wait for still run, and so does a job that has begun."""
        self.state = "stopping"
        self._on_stop()

    def require_ready(self) -> None:
        if self.state != "ready":
            raise unavailable(self.state, f"the server is {self.state}; try again later")

    def require_model(self, name: str | None) -> None:
        if name and name not in (self.settings.name, self.settings.defaults.model):
            message = f"there is no model {shorten(name)} here; ask for {self.settings.name}, or leave it out"
            raise ApiError(404, "model_not_found", message, "model")

    def admit(self) -> Task:
        self.require_ready()
        return self.queue.admit()

    def explain(self, error: Exception) -> ApiError:
        if not isinstance(error, ApiError | RequestError):
            log.error("A request failed", exc_info=error)
        return errors.explain(error, self.settings.defaults.model, self.settings.name)

    def work(self) -> None:
        """Run tasks on this thread until the queue is closed."""
        while task := self.queue.take():
            if self.failure or (task.on_start and self.state == "stopping"):
                task.future.set_exception(unavailable("stopping", "the server is stopping; try again later"))
            else:
                self._settle(task)
            del task  # Or its result would stay in memory while the queue is idle.

    def _settle(self, task: Task) -> None:
        self.metrics.wait_seconds.observe(time.monotonic() - task.queued_at)
        with self.metrics.generation_seconds.time():
            outcome = self._run(task)
        self.metrics.generations.labels(outcome.code if isinstance(outcome, ApiError) else "ok").inc()
        if isinstance(outcome, ApiError):
            task.future.set_exception(outcome)
        else:
            task.future.set_result(outcome)

    def _run(self, task: Task) -> Output | ApiError:
        try:
            if task.on_start:
                task.on_start()
            return self.backend.run(task.request, task.on_step)
        except AbandonedError:
            return errors.cancelled()
        except GpuLostError as error:
            log.error("Stopping, so that a new process can take over", exc_info=error)
            self.failure = error
            self.stop()
            return ApiError(500, "gpu_lost", f"{error}; the server is stopping")
        except Exception as error:
            return self.explain(error)
