import json
from pathlib import Path

import pytest
import torch

from surestep.bench.models import build_model
from surestep.bench.tables import describe_workload
from surestep.bench.worker import Worker


def test_a_small_workload_is_measured_beside_eager(command):
    status, output, _ = command(
        "bench", "small-sd-vae", "--against", "eager", "--profile", "--json", "out.json"
    )
    results = json.loads(Path("out.json").read_text())
    ours, eager = (results["workloads"]["small-sd-vae"][method] for method in ("surestep", "eager"))
    assert (status, results["format"]) == (0, 1)
    assert 0 < ours["distance"] <= max(1e-5, 1.25 * eager["distance"])
    assert ours["new_size_kernels"] == 0 and ours["profile"]
    assert f"{eager['ms'] / ours['ms']:.2f}×" in output


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("sdxl", "no workload sdxl"),
        ("small --against tensorrt", "tensorrt"),
        ("small --json no/out.json", "no folder"),
    ],
)
def test_a_bad_request_gets_one_line(words, saying, assert_refused):
    assert_refused("bench", *words.split(), saying=saying)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sd15-unet", 859_520_964),
        ("sdxl-unet", 2_567_463_684),
        ("sdxl-vae", 83_653_863),
        ("svd-unet", 1_524_623_082),
        ("svd-vae", 97_742_847),
    ],
)
def test_architectures_have_the_published_models_sizes(name, parameters):
    model = build_model(name, torch.device("meta"), torch.float32)
    assert sum(weight.numel() for weight in model.parameters()) == parameters


def test_a_failed_method_is_shown_beside_the_others(tmp_path):
    worker = Worker("no-such-workload", "cpu", tmp_path)
    failure = worker.ask("start", "compile")
    assert worker.ask("resize") == failure
    worker.close()
    table = describe_workload("some", {"surestep": {"ms": 2.0}, "eager": {"ms": 5.0}, "compile": failure})
    assert "2.50×" in table and "compile failed: KeyError" in table
