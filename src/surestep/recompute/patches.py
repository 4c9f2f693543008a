"""Replace a VAE's methods with their sliced versions."""

import warnings
from typing import Any

import torch
from torch import nn

from surestep.blocks.call import NotUnderstoodError
from surestep.errors import SurestepError
from surestep.recompute.families import FAMILIES, family_of
from surestep.recompute.family import Family
from surestep.recompute.offload import Offloading
from surestep.runtime import attachment, patching
from surestep.runtime.guards.opaque import why_opaque

_TORCH_CLASSES = {
    *(nn.ModuleList, nn.Sequential, nn.Identity, nn.Dropout, nn.SiLU),
    *(nn.GroupNorm, nn.ZeroPad2d, nn.Conv2d, nn.Conv3d),
}


def slice_methods(model: Any, vram: int | None) -> None:
    methods, offloading = family_of(type(model)).methods, Offloading(vram)
    attachment.detach(model)  # `accelerate` patches the same methods.
    for path in methods:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(vars(module).get(name), SlicedMethod):  # An earlier call may have had another `vram`.
            del vars(module)[name]
        patch = SlicedMethod(module, patching.PICKLE_FORMAT, type(model), path, offloading)
        if not patching.install(module, patch, name):
            raise SurestepError(
                f"other code has replaced this VAE's {path}; remove that patch before calling low_memory"
            )


class SlicedMethod(patching.MethodPatch):
    __slots__ = ("_cls", "_offloading")

    def __init__(
        self,
        module: nn.Module,
        pickle_format: int,
        cls: type,
        path: str,
        offloading: Offloading | None = None,
    ) -> None:
        super().__init__(module, pickle_format, path)
        self._cls, self._offloading = cls, offloading or Offloading()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, family = self.module, FAMILIES[self._cls]
        if not torch.compiler.is_compiling():
            try:
                if reason := why_unsupported(module, family):
                    raise NotUnderstoodError(reason)
                with self._offloading.on(next(module.parameters()).device):
                    return family.methods[self._path](module, *args, **kwargs)
            except NotUnderstoodError as error:
                warnings.warn(
                    f"surestep saves no memory in {type(module).__name__}: it {error}", stacklevel=1
                )
        return self.own_method(module)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, patching.PICKLE_FORMAT, self._cls, self._path, self._offloading)


def why_unsupported(model: nn.Module, family: Family) -> str | None:
    """We read its modules' weights and never call them, so anything else that they would do rules us out."""
    called = {inner for one in model.modules() if isinstance(one, family.called) for inner in one.modules()}
    for name, module in list(model.named_modules())[1:]:
        if module not in called and (reason := _why_unknown(module, family)):
            return f"contains {name}, which {reason}"
    return None


def _why_unknown(module: nn.Module, family: Family) -> str | None:
    if type(module) not in family.classes and type(module) not in _TORCH_CLASSES:
        return f"is a {type(module).__module__}.{type(module).__name__}"
    if module._backward_hooks or module._backward_pre_hooks:
        return "has a backward hook"
    if isinstance(module, nn.Conv2d | nn.Conv3d) and (
        module.padding_mode != "zeros"
        or module.groups != 1
        or max(module.dilation) != 1
        or module.bias is None
    ):
        return "is a convolution with groups, dilation, no bias, or padding other than zeros"
    reason = why_opaque(module)
    return reason.text if reason else None
