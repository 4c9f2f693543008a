"""Whether a model gains anything from being accelerated, and if not, why."""

from torch import nn

from surestep.models import spec_for
from surestep.models.stacks import repeated_blocks
from surestep.runtime.guards.regions import RegionScan
from surestep.runtime.guards.scan import RewriteScan
from surestep.runtime.options import Options
from surestep.utils.reasons import Code

NO_BLOCKS = (
    "which has no rewrite, and no repeated blocks that surestep can find (name them in _repeated_blocks)"
)


def count_blocks(model: nn.Module) -> int:
    spec = spec_for(model)
    return (
        len(repeated_blocks(model))
        if spec.executor == "compiled"
        else sum(map(spec.is_block, model.modules()))
    )


def why_no_speedup(model: nn.Module, options: Options) -> str | None:
    """What the user ignores or compiles is no cause."""
    if not (count := count_blocks(model)):
        return f"is a {type(model).__name__}, {NO_BLOCKS}"
    scan = (RegionScan if spec_for(model).executor == "compiled" else RewriteScan)(model, options)
    causes = scan.unreachable | scan.slow
    if len(causes) < count or any(reason.code is Code.IGNORED for reason in causes.values()):
        return None
    block = next(module for module in scan.names if module in causes)
    return f"has no fast block: {scan.names[block]} {causes[block]}"
