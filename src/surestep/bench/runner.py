"""The order of a benchmark's steps: everything slow to prepare first, then timings one at a time."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from surestep.bench.catalogue import EIGHT_BITS, EXCLUSIVE, LARGE, peers_of
from surestep.bench.worker import Worker

RESULTS_FORMAT = 1
# They need mostly the same kernels, so they share a cache.
_OURS = ("surestep", "step-cache", *EIGHT_BITS, "uncapped")
Metrics = dict[str, Any]


def run_benchmarks(
    workloads: list[str], peers: list[str], jobs: int, profile: bool, announce: Callable[[str], None]
) -> Iterator[Metrics]:
    """Yield the results so far after each workload. `jobs` workloads are prepared at once."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results: Metrics = {
        "format": RESULTS_FORMAT,
        "machine": _describe_machine(device),
        "jobs": jobs,
        "workloads": {},
    }
    exclusive = [name for name in workloads if name in EXCLUSIVE]
    large = [name for name in workloads if name in LARGE]
    workloads = [name for name in workloads if name not in exclusive + large]
    for start in range(0, len(workloads), jobs):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
            trials = [
                _Trial(name, peers_of(name, peers), device, Path(folder, name), stack)
                for name in workloads[start : start + jobs]
            ]
            for step in _PREPARATION:
                for trial in trials:
                    announce(f"{trial.workload}: {step.__name__.replace('_', ' ')}")
                    step(trial)
            for trial in trials:
                announce(f"{trial.workload}: timing")
                results["workloads"][trial.workload] = trial.measure(profile)
                yield results
    for name in large:
        announce(f"{name}: one method at a time")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
            trial = _Trial(name, peers_of(name, peers), device, Path(folder, name), stack)
            results["workloads"][name] = trial.run_sequentially(profile)
        yield results
    for name, metrics in _measure_exclusively(exclusive, peers, device, announce):
        results["workloads"][name] = metrics
        yield results


def _measure_exclusively(
    workloads: list[str], peers: list[str], device: str, announce: Callable[[str], None]
) -> Iterator[tuple[str, Metrics]]:
    """Each with the whole GPU to itself. The processes start together, since importing is slow."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        workers = {
            name: {
                method: stack.enter_context(closing(Worker(name, device, Path(folder, name, method))))
                for method in ("surestep", *peers_of(name, peers))
            }
            for name in workloads
        }
        for name, by_method in workers.items():
            announce(f"{name}: timing")
            metrics = {}
            for method, worker in by_method.items():
                metrics[method] = worker.ask("measure", method)
                worker.close()
            yield name, metrics


class _Trial:
    """One workload under every method."""

    def __init__(self, workload: str, peers: list[str], device: str, folder: Path, stack: ExitStack) -> None:
        def spawn(caches: str) -> Worker:
            return stack.enter_context(closing(Worker(workload, device, folder / caches)))

        folder.mkdir()
        self.workload, self._reference = workload, str(folder / "reference.pt")
        self._figures: Metrics = {method: {} for method in ("surestep", *peers)}
        caches = {method: "surestep" if method in _OURS else method for method in self._figures}
        self._workers = {method: spawn(caches[method]) for method in self._figures if method != "no-graphs"}
        self._reference_worker = spawn("reference")
        self._second_start = spawn("surestep")

    def start_compiling(self) -> None:
        if "compile" in self._workers:
            self._workers["compile"].send("start", "compile")

    def start_plain(self) -> None:
        self._save_reference()
        if "eager" in self._workers:
            self._figures["eager"] |= self._workers["eager"].ask("start", "eager")

    def start_surestep(self) -> None:
        for method in _OURS:
            if method in self._workers:
                self._figures[method] |= self._workers[method].ask("start", method)

    def await_compiling(self) -> None:
        if "compile" in self._workers:
            self._figures["compile"] |= self._workers["compile"].receive()

    def start_from_warm_cache(self) -> None:
        """Without graphs, which a first call does not use: this process can then measure that method too."""
        again = self._second_start.ask("start", "no-graphs")
        self._figures["surestep"] |= (
            again if "error" in again else {"warm_first_call_s": again["first_call_s"]}
        )
        if "no-graphs" in self._figures:
            self._workers["no-graphs"] = self._second_start
        else:
            self._second_start.close()

    def measure(self, profile: bool) -> Metrics:
        for method, worker in self._workers.items():
            self._figures[method] |= worker.ask("measure", self._reference)
        self._resize_and_profile(profile)
        for worker in self._workers.values():
            worker.close()
        return self._figures

    def run_sequentially(self, profile: bool) -> Metrics:
        """Replaces the steps above, with one model on the GPU at a time."""
        self._save_reference()
        for method, worker in self._workers.items():
            self._figures[method] |= worker.ask("start", method) | worker.ask("measure", self._reference)
            if method == "surestep":
                self._resize_and_profile(profile)
            worker.close()
        self.start_from_warm_cache()
        if "no-graphs" in self._workers:
            self._figures["no-graphs"] |= self._workers["no-graphs"].ask("measure", self._reference)
        return self._figures

    def _save_reference(self) -> None:
        if error := self._reference_worker.ask("save_reference", self._reference).get("error"):
            self._figures["reference"] = {"error": error}
        self._reference_worker.close()

    def _resize_and_profile(self, profile: bool) -> None:
        # The profile comes last, since a process that has been profiled launches more slowly.
        for request in ("resize", "profile") if profile else ("resize",):
            self._figures["surestep"] |= self._workers["surestep"].ask(request)


# torch.compile works in the background until it is awaited.
_PREPARATION = (
    _Trial.start_compiling,
    _Trial.start_plain,
    _Trial.start_surestep,
    _Trial.await_compiling,
    _Trial.start_from_warm_cache,
)


def _describe_machine(device: str) -> dict[str, str]:
    packages = ["torch", "diffusers"]
    if device == "cuda":
        name = torch.cuda.get_device_name()
        packages += ["triton"] if find_spec("triton") else []
    else:
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {"device": name} | {package: import_module(package).__version__ for package in packages}
