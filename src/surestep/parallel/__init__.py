"""One generation, sharded across the processes of `torch.distributed`'s default group.

Every process runs the whole pipeline with the same arguments, and does only its shard of the heavy calls.
"""

from typing import Any

from surestep.models import spec_for
from surestep.parallel import batches, frames, tokens
from surestep.utils.names import parts_of


def shard(pipe: Any) -> list[str]:
    """Returns the names of the denoisers that each process will have to run in full."""
    unsharded = []
    for name, part in parts_of(pipe).items():
        if tokens.can_shard(part):
            tokens.shard(part)
        elif batches.can_shard(part):
            batches.shard(part)
        elif spec_for(part).is_denoiser or name.startswith(("unet", "transformer")):
            unsharded.append(name)
    if frames.can_shard(pipe):
        frames.shard(pipe)
    elif (decoder := getattr(getattr(pipe, "vae", None), "decoder", None)) and batches.can_shard(decoder):
        batches.shard(decoder)
    return unsharded
