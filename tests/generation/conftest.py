import json
from functools import cache

import pytest
import tiny_pipelines
import torch
from PIL import Image

from surestep.generation.runner import Runner, Setup


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From the name of a tiny pipeline to its folder."""
    root = tmp_path_factory.mktemp("saved")

    @cache
    def saved(name):
        getattr(tiny_pipelines, name)().save_pretrained(root / name)
        return str(root / name)

    return saved


@pytest.fixture
def weightless(tmp_path):
    """A runner for a folder that has an index and nothing else."""

    def weightless(class_name, notify=print, scheduler=None, **index):
        folder = tmp_path / class_name
        (folder / "scheduler").mkdir(parents=True, exist_ok=True)
        (folder / "model_index.json").write_text(json.dumps({"_class_name": class_name, **index}))
        (folder / "scheduler/scheduler_config.json").write_text(json.dumps(scheduler or {}))
        return Runner(Setup(str(folder)), notify)

    return weightless


@pytest.fixture
def photo():
    return Image.radial_gradient("L").convert("RGB").resize((16, 16))


@pytest.fixture
def mask():
    mask = Image.new("L", (16, 16))
    mask.paste(255, (0, 0, 8, 16))
    return mask
