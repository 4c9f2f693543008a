"""Make one image or video with all of torchrun's processes."""

import sys
from pathlib import Path

from surestep.generation import loading, process_group, sampling
from surestep.generation.request import Request
from surestep.utils.support import require_support


def sample_together(request: Request, out: Path | None) -> Path | None:
    """The first process writes the result, and returns where."""
    require_support("--parallel")
    from surestep.parallel import shard

    kind = loading.pipeline_class(request.model, from_image=request.image is not None)
    arguments = sampling.arguments_for(request, kind)
    out = out or Path(f"surestep{sampling.suffix_of(kind)}")
    with process_group.joined(exchanges_tensors=True) as own:
        if own.rank == 0:
            sampling.require_output(out, kind)
        pipe = sampling.load_accelerated(kind, request, own.device)
        pipe.set_progress_bar_config(disable=own.rank > 0)
        own.add_up([0])  # Waits for the slowest download, which the GPUs' exchanges would not.
        with process_group.needing_others():
            if own.count == 1:
                print("surestep: --parallel needs several processes: start it with torchrun", file=sys.stderr)
            elif (unshared := shard(pipe)) and own.rank == 0:
                print(f"surestep: every process runs all of {', '.join(unshared)}", file=sys.stderr)
            results = sampling.draw(pipe, request, arguments)
    if own.rank > 0:
        return None
    sampling.write(pipe, results, out)
    return out
