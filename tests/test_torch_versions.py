"""torch's private APIs come and go between its releases, and none is relied on."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from tiny_models import Twins

import surestep
from surestep.runtime import support
from surestep.utils import torch_private
from surestep.weights.channels_last import ChannelsLastWeight

SOURCE = Path(surestep.__file__).parent
PRIVATE = re.compile(r"\b(torch(\.\w+)*|Tensor)\._[a-zA-Z]|from torch\S* import .*\b_[a-z]")


def test_only_one_file_names_a_private_api():
    files = (file for file in SOURCE.rglob("*.py") if PRIVATE.search(file.read_text("utf-8")))
    assert [file.name for file in files if file.name != "torch_private.py"] == []


@pytest.fixture
def without(monkeypatch):
    def without(*paths):
        for path in paths:
            monkeypatch.delattr(path, raising=False)
        importlib.reload(torch_private)
        support.why_unsupported.cache_clear()

    yield without
    monkeypatch.undo()
    importlib.reload(torch_private)
    support.why_unsupported.cache_clear()


def test_a_torch_without_the_optional_ones_is_only_slower(without, device):
    names = ("_addmm_activation", "_scaled_mm", "_foreach_copy_", "_C._storage_Use_Count")
    without(*(f"torch.{name}" for name in names), "torch._scaled_dot_product_cudnn_attention")
    for name in ("sd15", "flux"):
        twins = Twins(name, device, torch.float16)
        twins.agree((1, 4, 4), calls=3)
        assert (twins.report.fast_calls, twins.report.fallbacks) == (3, [])
        assert ChannelsLastWeight not in map(type, twins.fast.parameters())


def test_a_torch_without_a_needed_one_is_named(without):
    without("torch._C.DisableTorchFunctionSubclass")
    with pytest.warns(UserWarning, match="this release of torch lacks .*subclasses_ignored"):
        surestep.accelerate(torch.nn.Linear(2, 2))
