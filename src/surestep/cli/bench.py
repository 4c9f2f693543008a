"""`surestep bench`."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from surestep.bench import catalogue
from surestep.bench.tables import describe_machine, describe_own_pipeline, describe_workload
from surestep.cli import options
from surestep.cli.messages import print_notice, say
from surestep.errors import SurestepError
from surestep.generation.paths import require_writable
from surestep.generation.request import Request
from surestep.runtime.support import require_support
from surestep.utils.files import replacing

_CHOICES = ", ".join((*catalogue.PRESETS, *catalogue.WORKLOADS))


@options.expand(settings=options.request_settings)
def bench(
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"{_CHOICES}. Default: main on a GPU, small on a CPU.")
    ] = None,
    against: Annotated[str, typer.Option(help=f"Any of {','.join(catalogue.PEERS)}.")] = "eager,compile",
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the results here too.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show where surestep's time goes.")] = False,
    jobs: Annotated[
        int, typer.Option(min=1, help="Workloads to compile at once. They must fit in VRAM together.")
    ] = 1,
    model: Annotated[
        str | None, typer.Option(help="Measure this pipeline of yours instead, with the options of generate.")
    ] = None,
    prompt: options.Prompt = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure surestep beside eager PyTorch and torch.compile, on seeded random weights or your own model."""
    names, peers = catalogue.expand_workloads(workloads or []), catalogue.parse_peers(against)
    if json_path is not None:
        require_writable(json_path)
    if model is None and (prompt is not None or any(value is not None for value in settings.values())):
        raise SurestepError("the workloads have fixed inputs; to measure your own, give --model")
    if model is not None and (names or profile):
        raise SurestepError("--model measures one pipeline: leave out the workloads and --profile")
    require_support("bench")
    progress = Console(stderr=True, log_path=False)
    with progress.status("starting") as status:
        announce = status.update if progress.is_terminal else progress.log
        if model is None:
            reports = _run_workloads(names, peers, jobs, profile, announce)
        else:
            reports = _run_model(Request(model, prompt, seed=0, **settings), peers, announce)
        for results in reports:
            if json_path is not None:
                with replacing(json_path, is_shared=True) as partial:
                    partial.write_text(json.dumps(results, indent=1) + "\n")
    if any("error" in metrics for methods in results["workloads"].values() for metrics in methods.values()):
        raise typer.Exit(1)


def _run_model(request: Request, peers: list[str], announce: Callable[[str], None]) -> Iterator[Any]:
    from surestep.bench.runner import run_own_pipeline
    from surestep.generation.runner import Runner, Setup

    Runner(Setup(request.model), print_notice).check(request)
    results = run_own_pipeline(request, peers, announce)
    for line in describe_own_pipeline(results).split("\n"):
        say(line)
    yield results


def _run_workloads(
    names: list[str], peers: list[str], jobs: int, profile: bool, announce: Callable[[str], None]
) -> Iterator[Any]:
    import torch

    from surestep.bench.runner import run_benchmarks

    has_gpu = torch.cuda.is_available()
    names = names or list(catalogue.MAIN if has_gpu else catalogue.SMALL)
    for name in names:
        if not has_gpu and not catalogue.runs_on_cpu(name):
            raise SurestepError(f"{name} needs a CUDA GPU; `surestep bench small` runs on a CPU")
    for results in run_benchmarks(names, peers, jobs, profile, announce):
        name, methods = list(results["workloads"].items())[-1]
        if len(results["workloads"]) == 1:
            print(describe_machine(results))
        print(f"\n{describe_workload(name, methods)}", flush=True)
        yield results
