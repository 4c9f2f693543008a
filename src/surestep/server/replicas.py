"""Copies of the model on Ray Serve. The routes, the queue and the jobs stay in the server's process."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError

from surestep.errors import SurestepError, one_line
from surestep.generation.messages import RequestError
from surestep.generation.request import Request
from surestep.generation.setup import Setup
from surestep.generation.steps import OnStep
from surestep.server.errors import ApiError
from surestep.server.model import GpuLostError, LocalModel, ModelInfo, Output
from surestep.server.queue import AbandonedError
from surestep.server.service import log

# A request that kills its replica must not go on to kill them all.
_MAX_TRIES = 2
_POLL_SECONDS = 0.2


class Replica:
    def __init__(self, setup: Setup, defaults: Request) -> None:
        # Off the event loop, which must go on answering Ray's health checks.
        self._thread = ThreadPoolExecutor(1)
        self._model = LocalModel(setup, lambda notice: log.warning("%s", notice))
        self._info = self._thread.submit(self._model.start, defaults).result()
        self._failure: GpuLostError | None = None

    async def info(self) -> ModelInfo:
        return self._info

    async def check_health(self) -> None:
        if self._failure:
            raise self._failure

    async def run(self, request: Request) -> AsyncIterator[tuple[int, int] | Output | SurestepError]:
        """Yields the steps that are done and their total, and last the outcome."""
        if self._failure:
            os._exit(1)  # Ray then replaces this replica at once, and another gets the request.
        loop, is_abandoned = asyncio.get_running_loop(), False
        events: asyncio.Queue[Any] = asyncio.Queue()

        def on_step(done: int, total: int) -> None:
            if is_abandoned:
                raise AbandonedError
            loop.call_soon_threadsafe(events.put_nowait, (done, total))

        working = loop.run_in_executor(self._thread, self._run, request, on_step)
        working.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while steps := await events.get():
                yield steps
            yield working.result()
        finally:
            is_abandoned = True

    def _run(self, request: Request, on_step: OnStep) -> Output | SurestepError:
        try:
            return self._model.run(request, on_step)
        except AbandonedError:
            return SurestepError("the request was cancelled")
        except GpuLostError as error:
            self._failure = error
            return error
        except SurestepError as error:
            if not isinstance(error, RequestError):
                log.exception("A request failed")
            return error


class Replicas:
    def __init__(self, setup: Setup, name: str, count: int, address: str | None) -> None:
        self._setup, self._address, self.concurrency = setup, address, count
        # A restarted server then takes over the replicas that a killed one left in a cluster.
        self._app = "surestep-" + "".join(letter if letter.isalnum() else "-" for letter in name)
        # It never loads the weights.
        self._local = LocalModel(setup, lambda _: None)
        self.makes_video = self._local.makes_video
        self._is_deployed = False

    def start(self, defaults: Request) -> ModelInfo:
        self._local.least_request(defaults)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            local = {} if self._address else {"include_dashboard": False}
            ray.init(self._address or "local", namespace="serve", **local)
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without draining.
            deployment = serve.deployment(
                Replica,
                num_replicas=self.concurrency,
                max_ongoing_requests=1,
                ray_actor_options=self._resources(),
            )
            serve.start(proxy_location="Disabled")
            self._is_deployed = True
            self._handle = serve.run(
                deployment.bind(self._setup, defaults), name=self._app, route_prefix=None
            )
            return self._handle.info.remote().result()
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise SurestepError(f"cannot start the replicas: {one_line(error)}") from error

    def _resources(self) -> dict[str, int]:
        """Ray would wait for ever for what a machine does not have. A cluster may still grow."""
        has = ray.cluster_resources()
        kind = "GPU" if self._setup.device != "cpu" and (has.get("GPU") or self._setup.device) else "CPU"
        if self._address is None and (count := int(has.get(kind, 0))) < self.concurrency:
            raise SurestepError(
                f"{self.concurrency} replicas need a {kind} each, but this machine has {count}"
            )
        return {"num_cpus": 0, "num_gpus": 1} if kind == "GPU" else {"num_cpus": 1}

    def check(self, request: Request) -> None:
        self._local.check(request)

    def run(self, request: Request, on_step: OnStep) -> Output:
        """The seed is settled, so a second try makes what the first would have made."""
        for _ in range(_MAX_TRIES):
            try:
                outcome = asyncio.run(self._try(request, on_step))
            except RayActorError as error:
                log.warning("A replica died during a request: %s", one_line(error))
                continue
            if isinstance(outcome, GpuLostError):
                raise ApiError(500, "gpu_lost", f"{outcome}; the replica is being replaced")
            if isinstance(outcome, SurestepError):
                raise outcome
            return outcome
        raise ApiError(500, "replica_died", f"{_MAX_TRIES} replicas died while they ran this request")

    async def _try(self, request: Request, on_step: OnStep) -> Output | SurestepError:
        response, steps = self._handle.options(stream=True).run.remote(request), (0, 1)
        try:
            while True:
                coming = asyncio.ensure_future(anext(response))
                while not (await asyncio.wait([coming], timeout=_POLL_SECONDS))[0]:
                    on_step(*steps)  # A client may also leave while no replica is up.
                if isinstance(event := coming.result(), Output | SurestepError):
                    return event
                on_step(*(steps := event))
        except AbandonedError:
            response.cancel()
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)
            raise

    def stop(self) -> None:
        if self._is_deployed:
            serve.delete(self._app)
        ray.shutdown()
