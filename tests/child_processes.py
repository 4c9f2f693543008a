"""Python processes for tests, without the ten seconds that each would spend on its imports."""

import os
import runpy
import socket
import sys
from multiprocessing import get_all_start_methods, get_context
from pathlib import Path

import torch

_PRELOADED = ["surestep.bench.measuring", "surestep.generation.sampling"]
_MOST_SECONDS = 180


def quick_context():
    """Forks from a process that has done the imports. CUDA does not survive a fork."""
    if torch.cuda.is_available() or "forkserver" not in get_all_start_methods():
        return get_context("spawn")
    context = get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def run_as_ranks(words, *ranks):
    """Run a script on the CPU, once for each of `ranks`, which holds that process's own variables.

    Returns their exit statuses and all their errors. Unlike torchrun, it leaves them to end by themselves.
    """
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(ranks))}
    common = os.environ | place | {"CUDA_VISIBLE_DEVICES": ""}
    logs = [Path(f"errors-{rank}") for rank in range(len(ranks))]
    processes = [
        quick_context().Process(target=_run_script, args=(words, common | {"RANK": str(rank)} | own, log))
        for rank, (own, log) in enumerate(zip(ranks, logs, strict=True))
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(_MOST_SECONDS)
        return [process.exitcode for process in processes], "".join(log.read_text() for log in logs)
    finally:
        for process in processes:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _run_script(words, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    with log.open("w") as errors:
        os.dup2(errors.fileno(), sys.stderr.fileno())
    sys.argv = [str(word) for word in words]
    runpy.run_path(sys.argv[0], run_name="__main__")
