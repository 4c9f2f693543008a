import importlib
import importlib.util
import sys

import pytest
import torch
from comfyui_nodes.hosts import CHECKOUT, DOUBLE, PACK


@pytest.fixture(scope="session")
def comfy():
    sys.path.insert(0, CHECKOUT or str(DOUBLE))
    if CHECKOUT:
        importlib.import_module("comfy.cli_args").args.cpu = True
    importlib.import_module("comfy.sd")
    return sys.modules["comfy"]


@pytest.fixture(scope="session")
def pack(comfy):
    """Imported from its folder under another name, as ComfyUI does."""
    spec = importlib.util.spec_from_file_location("custom_nodes_surestep", PACK / "__init__.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def node(comfy, pack):
    """Runs a node by its name, and returns its output. As in ComfyUI, the test runs in inference mode."""

    def node(name, **inputs):
        cls = pack.NODE_CLASS_MAPPINGS[name]
        outputs = getattr(cls(), cls.FUNCTION)(**inputs)
        return (outputs["result"] if isinstance(outputs, dict) else outputs)[0]

    with torch.inference_mode():
        yield node
        comfy.model_management.interrupt_current_processing(False)
        comfy.model_management.unload_all_models()


@pytest.fixture
def leave_free(comfy, monkeypatch):
    """Sets the bytes that ComfyUI takes to be free."""

    def leave_free(count):
        def get_free_memory(device=None, torch_free_too=False):
            return (count, 0) if torch_free_too else count

        monkeypatch.setattr(comfy.model_management, "get_free_memory", get_free_memory)

    return leave_free
