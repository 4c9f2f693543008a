"""A process that holds one benchmark, with compiler caches of its own, and runs its steps on request."""

import multiprocessing
import os
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from surestep.bench.catalogue import OWN_PIPELINE, STREAMING, SWITCHING, TRAINING
from surestep.errors import one_line

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


class Worker:
    """Once a request has failed, every later one answers with that error."""

    def __init__(self, workload: str, device: str, caches: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, workload, device, caches))
        self._process.start()
        theirs.close()
        self._failure: dict[str, Any] | None = None

    def send(self, request: str, *args: Any) -> None:
        with suppress(OSError):  # `receive` reports a dead process.
            self._connection.send((request, args))

    def receive(self) -> dict[str, Any]:
        if self._failure is None:
            try:
                answer = self._connection.recv()
            except (EOFError, OSError):
                answer = {"error": "the process died"}
            if "error" not in answer:
                return answer
            self._failure = answer
        return self._failure

    def ask(self, request: str, *args: Any) -> dict[str, Any]:
        self.send(request, *args)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _benchmark_class(workload: str) -> Any:
    """Imported late: the cache directories must be set first."""
    if workload in TRAINING:
        from surestep.bench.training import TrainingBenchmark

        return TrainingBenchmark
    if workload in SWITCHING:
        from surestep.bench.switching import SwitchingBenchmark

        return SwitchingBenchmark
    if workload == OWN_PIPELINE:
        from surestep.bench.own_pipeline import OwnPipelineBenchmark

        return OwnPipelineBenchmark
    if workload in STREAMING:
        from surestep.bench.streaming import StreamingBenchmark

        return StreamingBenchmark
    from surestep.bench.measuring import InferenceBenchmark

    return InferenceBenchmark


def _serve(connection: Connection, workload: str, device: str, caches: Path) -> None:
    os.environ.update({name: str(caches / name.lower()) for name in _CACHES})
    os.environ.pop("SURESTEP_DISABLE", None)
    try:
        benchmark = _benchmark_class(workload)(workload, device)
        while True:
            request, args = connection.recv()
            connection.send(getattr(benchmark, request)(*args))
    except (EOFError, KeyboardInterrupt):
        return
    except Exception as error:
        connection.send({"error": one_line(error)})
