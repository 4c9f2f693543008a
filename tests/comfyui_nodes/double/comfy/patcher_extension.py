"""A stand-in for ComfyUI's chains of wrappers."""

from types import SimpleNamespace
from typing import Any, NamedTuple

WrappersMP = SimpleNamespace(DIFFUSION_MODEL="diffusion_model")
CallbacksMP = SimpleNamespace(ON_CLEANUP="cleanup", ON_DETACH="detach")


class WrapperExecutor(NamedTuple):
    original: Any
    class_obj: Any
    wrappers: list
    idx: int = 0

    @classmethod
    def new_class_executor(cls, *fields):
        return cls(*fields)

    def execute(self, *args, **kwargs):
        left = self.wrappers[self.idx :]
        return left[0](self, *args, **kwargs) if left else self.original(*args, **kwargs)

    def __call__(self, *args, **kwargs):
        return self._replace(idx=self.idx + 1).execute(*args, **kwargs)
