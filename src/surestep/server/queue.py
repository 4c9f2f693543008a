"""The bounded queue between the event loop, which answers clients, and the threads that run the model."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from surestep.generation.request import Request
from surestep.server.errors import ApiError
from surestep.server.model import Output


class AbandonedError(Exception):
    """Nobody waits for the result any more."""


class Task:
    """A request's place in the queue. It holds the place from its upload until its result is encoded."""

    request: Request
    queued_at: float

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.future: Future[Output] = Future()
        self.is_abandoned = False
        self.progress = 0  # percent of the steps
        # Set for a stored job, which a shutdown may leave for the next start.
        self.on_start: Callable[[], None] | None = None

    def submit(self, request: Request) -> asyncio.Future[Output]:
        self.request, self.queued_at = request, time.monotonic()
        if self.is_abandoned:
            self.future.cancel()
        else:
            self._queue.put(self)
        return asyncio.wrap_future(self.future)

    def on_step(self, done: int, total: int) -> None:
        if self.is_abandoned:
            raise AbandonedError
        self.progress = 100 * done // total

    def close(self) -> None:
        """Give the place up. Work that has begun stops at its next step."""
        self.is_abandoned = True
        self._queue.release(self)


class Queue:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._admitted: set[Task] = set()
        self._waiting: deque[Task] = deque()
        self._changed = threading.Condition()
        self._is_closed = False

    @property
    def admitted(self) -> int:
        return len(self._admitted)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def admit(self, even_if_full: bool = False) -> Task:
        with self._changed:
            if self.admitted >= self.capacity and not even_if_full:
                message = f"the queue is full, with {self.admitted} requests; try again later"
                raise ApiError(429, "queue_full", message, retry_after=1)
            self._admitted.add(task := Task(self))
        return task

    def put(self, task: Task) -> None:
        with self._changed:
            self._waiting.append(task)
            self._changed.notify()

    def release(self, task: Task) -> None:
        with self._changed:
            self._admitted.discard(task)
            if task in self._waiting:
                self._waiting.remove(task)
                task.future.cancel()

    def take(self) -> Task | None:
        """Wait for the oldest task. None means that the queue was closed."""
        with self._changed:
            while not self._is_closed:
                if not self._waiting:
                    self._changed.wait(0.5)  # A signal that reaches another thread does not end a wait.
                elif (task := self._waiting.popleft()).future.set_running_or_notify_cancel():
                    return task
        return None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
