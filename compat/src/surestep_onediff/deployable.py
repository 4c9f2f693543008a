"""`DeployableModule`, and `compile`, which makes one."""

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import surestep
from surestep.utils.arguments import allowing_non_finite_input
from surestep_onediff.environment import parse_boolean_from_env
from surestep_onediff.handles import Handle, handle_for
from surestep_onediff.missing import paid_edition_function
from surestep_onediff.options import read_options
from surestep_onediff.quantization import accelerate

logger = logging.getLogger("onediff")
_is_eager = False


@dataclass
class _Deployment:
    graph_file: Any = None
    has_run: bool = False


class DeployableModule(Handle):
    apply_online_quant = paid_edition_function("apply_online_quant")

    def save_graph(self, file_path: str | os.PathLike[str], *, process_state_dict: Any = None) -> None:
        surestep.save_warmup(self, file_path)

    def load_graph(
        self,
        file_path: str | os.PathLike[str],
        device: Any = None,
        run_warmup: bool = True,
        *,
        state_dict: Any = None,
    ) -> None:
        """The file suits any device, so the module's own is used."""
        surestep.load_warmup(self, file_path, run=run_warmup)

    def set_graph_file(self, file_path: str | os.PathLike[str] | None) -> None:
        for module in self.modules():
            if isinstance(module, DeployableModule):
                vars(module)["_deployment"] = _Deployment(file_path)

    def get_graph_file(self) -> Any:
        return vars(self)["_deployment"].graph_file

    def get_graph(self) -> surestep.Report:
        return surestep.report(self)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if _is_eager and self._torch_module is not self and "_hf_hook" not in vars(self):
            return self._torch_module(*args, **kwargs)
        deployment = vars(self)["_deployment"]
        if deployment.has_run:
            return self._call_compiled(args, kwargs)
        file = None
        if deployment.graph_file:  # A pipeline's parts are all given the same one.
            file = Path(
                f"{os.fspath(deployment.graph_file).removesuffix('.graph')}_{type(self).__name__}.graph"
            )
        is_loaded = file is not None and file.exists() and surestep.load_warmup(self, file, run=False)
        output = self._call_compiled(args, kwargs)
        deployment.has_run = True
        if file is not None and not is_loaded:
            try:
                self.save_graph(file)
            except surestep.SurestepError as error:
                warnings.warn(f"surestep: {error}", stacklevel=1)
        if parse_boolean_from_env("ONEDIFF_DEBUG"):
            logger.warning("surestep's report:\n%s", surestep.report(self))
        return output

    def _call_compiled(self, args: Any, kwargs: Any) -> Any:
        with allowing_non_finite_input():  # Scripts warm up on `torch.empty` tensors.
            return super()._call_impl(*args, **kwargs)


def has_run(module: Any) -> bool:
    return isinstance(module, DeployableModule) and vars(module)["_deployment"].has_run


def compile(
    torch_module: Any = None, *, backend: str | Callable[..., Any] = "oneflow", options: Any = None
) -> Any:
    """A fast handle that shares the module's weights. With no module, a decorator."""
    if torch_module is None:
        return partial(compile, backend=backend, options=options)
    if callable(backend):
        return backend(torch_module, options=options)
    choices = read_options(backend, options)
    if not callable(torch_module):
        raise TypeError(f"expected a torch module, not {type(torch_module).__name__}")
    if choices.is_disabled or not isinstance(torch_module, nn.Module):
        return torch_module
    handle = handle_for(torch_module, DeployableModule)
    handle.set_graph_file(choices.graph_file)
    return accelerate(handle, choices.graphs)


def oneflow_compile(
    torch_module: Any, use_graph: bool = True, options: Any = None, dynamic: bool = True
) -> Any:
    """`use_graph` and `dynamic` are OneDiff 0.12's."""
    if not use_graph:
        options = {"use_graph": False, "graph_file": read_options("oneflow", options).graph_file}
    return compile(torch_module, options=options)


def fallback_to_eager(value: bool = False) -> None:
    """As in OneDiff, it is False that selects eager."""
    global _is_eager
    _is_eager = not value
