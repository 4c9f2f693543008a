"""Python processes for tests, without the ten seconds that each would spend on its imports."""

import gc
import os
import runpy
import socket
import sys
import time
from multiprocessing import get_all_start_methods, get_context
from pathlib import Path

import torch

_TIMEOUT_SECONDS = 180
_PRELOADED = [
    "surestep.bench.measuring",
    "surestep.cli.app",
    "surestep.generation.sharded",
    "surestep.runtime.api",
    "torch.distributed.run",
    # diffusers and transformers import these on first use.
    "diffusers.guiders",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    "pydantic.main",
    "transformers.models.t5.modeling_t5",
]


def quick_context():
    """Forks from a process that has done the imports. CUDA does not survive a fork."""
    if torch.cuda.is_available() or "forkserver" not in get_all_start_methods():
        return get_context("spawn")
    context = get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def run_as_ranks(argv, *ranks):
    """Run a script on the CPU, once for each of `ranks`, which holds that process's own variables.

    Returns their exit statuses and all their stderr. Unlike torchrun, it lets the others outlive one.
    """
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port()), "WORLD_SIZE": str(len(ranks))}
    return _run_all(_run_script, argv, [group | {"RANK": str(rank)} | own for rank, own in enumerate(ranks)])


def torchrun(*argv):
    """Run torchrun on the CPU, with workers that fork from it. Returns its exit status and its stderr."""
    [status], errors = _run_all(_run_torchrun, ["--start-method=fork", "--run-path", *argv], [{}])
    return status, errors


def serve_small_benchmark(connection, workload, *args):
    """A bench worker's main function, with small inputs and only the minimum number of repeats."""
    from surestep.bench import measuring, worker, workloads

    gc.freeze()
    measuring._MIN_SECONDS = 0
    if shape := workloads._SHAPES.get(workload):
        workloads._SHAPES[workload] = shape._replace(size=(4, 4), other_size=(3, 5))
    worker._serve(connection, workload, *args)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _run_all(main, argv, environments):
    common = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    logs = [Path(f"errors-{index}") for index in range(len(environments))]
    processes = [
        quick_context().Process(target=_start, args=(main, list(map(str, argv)), common | own, log))
        for own, log in zip(environments, logs, strict=True)
    ]
    for process in processes:
        process.start()
    try:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in processes], "".join(log.read_text() for log in logs)
    finally:
        for process in processes:
            process.terminate()  # So that torchrun stops its workers.
            process.join(5)
            process.kill()


def _start(main, argv, environment, log):
    gc.freeze()  # Or every full collection walks, and so copies, all that the imports made.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("w") as errors:
        os.dup2(errors.fileno(), sys.stderr.fileno())
    main(argv)


def _run_script(argv):
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def _run_torchrun(argv):
    from torch.distributed import run

    run.main(argv)
