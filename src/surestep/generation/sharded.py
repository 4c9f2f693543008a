"""Make one image or video, sharded across torchrun's processes."""

from surestep.generation import process_group
from surestep.generation.messages import Message, Notify
from surestep.generation.request import Request
from surestep.generation.runner import Result, Runner
from surestep.parallel import shard
from surestep.utils.distributed import explain_failed_collectives


def run_sharded(runner: Runner, request: Request, notify: Notify) -> Result | None:
    """Rank 0 gets the result."""
    with process_group.joined(runner.device, exchanges_tensors=True) as group:
        runner.shows_progress &= group.rank == 0
        runner.load()
        group.barrier()  # NCCL would time out waiting for the slowest download.
        with explain_failed_collectives():
            if group.world_size == 1:
                notify(Message("only 1 process is running, so nothing is sharded; start more with torchrun"))
            elif (unsharded := shard(runner.pipe)) and group.rank == 0:
                notify(Message(f"cannot shard {', '.join(unsharded)}, so every process runs all of it"))
        result = runner.run(request)
    return result if group.rank == 0 else None
