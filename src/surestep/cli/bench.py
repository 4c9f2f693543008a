"""`surestep bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from surestep.bench import catalogue
from surestep.bench.tables import describe_workload
from surestep.errors import SurestepError
from surestep.generation.paths import require_writable
from surestep.runtime.support import require_support

_CHOICES = ", ".join((*catalogue.PRESETS, *catalogue.WORKLOADS))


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
) -> None:
    """Measure surestep beside eager PyTorch and torch.compile, on seeded random weights."""
    names, peers = catalogue.expand_workloads(workloads or []), catalogue.parse_peers(against)
    if json_path is not None:
        require_writable(json_path)

    require_support("bench")
    import torch

    from surestep.bench.runner import run_benchmarks

    has_gpu = torch.cuda.is_available()
    names = names or list(catalogue.MAIN if has_gpu else catalogue.SMALL)
    for name in names:
        if not has_gpu and not catalogue.runs_on_cpu(name):
            raise SurestepError(f"{name} needs a CUDA GPU; `surestep bench small` runs on a CPU")
    failed = False
    progress = Console(stderr=True, log_path=False)
    with progress.status("starting") as status:
        announce = status.update if progress.is_terminal else progress.log
        for results in run_benchmarks(names, peers, jobs, profile, announce):
            name, methods = list(results["workloads"].items())[-1]
            if len(results["workloads"]) == 1:
                print(", ".join(f"{key} {value}" for key, value in results["machine"].items()))
            print(f"\n{describe_workload(name, methods)}", flush=True)
            failed |= any("error" in metrics for metrics in methods.values())
            if json_path is not None:
                json_path.write_text(json.dumps(results, indent=1) + "\n")
    if failed:
        raise typer.Exit(1)
