"""Scripts as OneDiff's users write them run unchanged."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import tiny_pipelines

from surestep.utils.metrics import distance


@pytest.mark.parametrize(
    ("script", "build"),
    [
        ("svd_pipe", tiny_pipelines.svd),
        ("svd_unet", tiny_pipelines.svd),
        ("sdxl_parts", tiny_pipelines.sdxl),
        ("unet_timing", tiny_pipelines.sd),
    ],
)
def test_a_script_gives_eagers_result(script, build, device, assert_fast, tmp_path, monkeypatch):
    build().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "argv", [script, "--model", "model", "--device", str(device)])
    for _ in range(2):  # The second run finds what the first has saved.
        found = runpy.run_path(str(Path(__file__).parent / "scripts" / f"{script}.py"))
        assert distance(found["compiled"], found["eager"]) < 1e-5
        assert_fast(found["denoiser"], plain_calls=script == "unet_timing")  # Its warm-up on NaN.
