"""Make one image or video, sharded across torchrun's processes."""

from pathlib import Path

from surestep.generation import loading, process_group, sampling
from surestep.generation.messages import Message, Notify
from surestep.generation.request import Request
from surestep.parallel import shard
from surestep.utils.distributed import explain_failed_collectives


def sample_sharded(request: Request, out: Path | None, notify: Notify) -> Path | None:
    """Rank 0 writes the result and returns its path."""
    cls = loading.pipeline_class(request.model, from_image=request.image is not None)
    arguments = sampling.arguments_for(request, cls)
    out = out or Path(f"surestep{sampling.suffix_of(cls)}")
    with process_group.joined(exchanges_tensors=True) as group:
        if group.rank == 0:
            sampling.require_output(out, cls)
        pipe = sampling.load_accelerated(cls, request, group.device, notify)
        pipe.set_progress_bar_config(disable=group.rank > 0)
        group.barrier()  # NCCL would time out waiting for the slowest download.
        with explain_failed_collectives():
            if group.world_size == 1:
                notify(Message("only 1 process is running, so nothing is sharded; start more with torchrun"))
            elif (unsharded := shard(pipe)) and group.rank == 0:
                notify(Message(f"cannot shard {', '.join(unsharded)}, so every process runs all of it"))
            clips = sampling.run_pipeline(pipe, request, arguments, notify)
    if group.rank > 0:
        return None
    sampling.write(pipe, clips, out)
    return out
