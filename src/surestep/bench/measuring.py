"""The measurements of one workload under one method. Each runs in its own process."""

import gc
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import surestep
from surestep.bench.catalogue import CAPPED, LARGE, PIPELINES, TEXT, WITH_USER_CODE
from surestep.bench.methods import apply_method
from surestep.bench.models import default_dtype
from surestep.bench.pipelines import build_pipeline
from surestep.bench.text import build_encoder
from surestep.bench.workloads import Job, build_call
from surestep.train.allocator import cap_vram
from surestep.utils.metrics import distance

_MIN_REPEATS, _MIN_SECONDS = 5, 1.0
_PROFILE_ROWS = 25
_MAX_REFERENCE_GIB = 48


def build_job(workload: str, device: torch.device, dtype: torch.dtype) -> Job:
    if workload in TEXT:
        return build_encoder(workload, device, dtype)
    return (build_pipeline if workload in PIPELINES else build_call)(workload, device, dtype)


def cap_memory(device: torch.device, gib: int) -> None:
    cap_vram(device, gib * 2**30)


def seconds_of(work: Callable[[], Any], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def steady_state_metrics(work: Callable[[], Any], device: torch.device, repeats: int) -> dict[str, Any]:
    """The first call sets things up, such as an optimizer's state, so it is reported apart."""
    metrics = {"first_call_s": seconds_of(work, device), "repeats": repeats}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    metrics["ms"] = 1000 * statistics.median(seconds_of(work, device) for _ in range(repeats))
    if device.type == "cuda":
        metrics["peak_mib"] = torch.cuda.max_memory_reserved() / 2**20
        metrics["allocated_mib"] = torch.cuda.max_memory_allocated() / 2**20
    return metrics


class InferenceBenchmark:
    def __init__(self, workload: str, device: str) -> None:
        self.workload, self.device = workload, torch.device(device)
        self.job: Any = None
        self.output: Any = None
        torch.set_grad_enabled(False)

    def save_reference(self, path: str) -> dict[str, Any]:
        """Plain diffusers in fp32, with TF32 off."""
        if self.device.type == "cuda" and self.workload not in LARGE:
            # torch.compile is at work on the same GPU, and the allocator's cache would leave it no room.
            cap_memory(self.device, _MAX_REFERENCE_GIB)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            torch.save(build_job(self.workload, self.device, torch.float32).result().cpu(), path)
        self._release()
        return {}

    def start(self, method: str) -> dict[str, Any]:
        """Build the workload, and time the method's set-up together with its first call."""
        self.job = build_job(self.workload, self.device, default_dtype(self.device, self.workload))
        self._release()
        if self.workload in CAPPED and method != "uncapped" and self.device.type == "cuda":
            cap_memory(self.device, CAPPED[self.workload])

        def first_call() -> None:
            apply_method(method, self.job.target, strict=self.workload not in WITH_USER_CODE)
            self.output = self.job.result().cpu()

        metrics = {"first_call_s": self._seconds(first_call)}
        if self.workload not in PIPELINES:
            metrics["second_call_s"] = self._seconds(self.job.run)  # It captures surestep's graph.
        self._release()
        return metrics

    def measure(self, reference: str) -> dict[str, Any]:
        is_long = self.workload in PIPELINES and (self.workload, self.device.type) != (
            "cifar-pipeline",
            "cuda",
        )
        self._release()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if not is_long:
            self.output = self.job.result().cpu()
        times = [self._seconds(self.job.run)]
        while not is_long and (len(times) < _MIN_REPEATS or sum(times) < _MIN_SECONDS):
            times.append(self._seconds(self.job.run))
        metrics: dict[str, Any] = {"ms": 1000 * statistics.median(times), "repeats": len(times)}
        if self.device.type == "cuda":
            metrics["peak_mib"] = torch.cuda.max_memory_reserved() / 2**20
        if Path(reference).exists():
            metrics["distance"] = distance(self.output, torch.load(reference))
        metrics["graphs"] = surestep.report(self.job.target).graphs_captured
        self._release()
        return metrics

    def resize(self) -> dict[str, Any]:
        """What the first two calls at a new size cost beyond later ones."""
        if self.job.run_resized is None:
            return {}
        kernels = _count_compiled_kernels()
        first, second, third = (self._seconds(self.job.run_resized) for _ in range(3))
        self._release()
        return {
            "new_size_s": first + second - 2 * third,
            "new_size_kernels": _count_compiled_kernels() - kernels,
        }

    def profile(self) -> dict[str, Any]:
        """The kernels (on a CPU, the operators) that take longest: name, launches and milliseconds."""
        on_gpu = self.device.type == "cuda"
        activities = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[activities.CUDA if on_gpu else activities.CPU]) as profiler:
            self._seconds(self.job.run)
        microseconds: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        for event in profiler.key_averages():
            microseconds[event.key] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            launches[event.key] += event.count
        self._release()
        longest = microseconds.most_common(_PROFILE_ROWS)
        return {"profile": [(name[:100], launches[name], spent / 1000) for name, spent in longest if spent]}

    def _seconds(self, work: Callable[[], Any]) -> float:
        return seconds_of(work, self.device)

    def _release(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _count_compiled_kernels() -> int:
    return sum(1 for _ in Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin"))
