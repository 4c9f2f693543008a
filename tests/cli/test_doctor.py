import json
import re

import diffusers
import pytest
import torch
import transformers

from surestep.ops import selfcheck


def test_doctor_names_versions_and_checks_every_operation(command):
    status, output, _ = command("doctor")
    assert status == 0 and torch.__version__.split("+")[0] in output
    assert "  ok      GEGLU" in output and "FAILED" not in output
    assert torch.cuda.is_available() or "No CUDA GPU" in output


def test_doctor_fails_and_advises_when_a_kernel_is_wrong(command, monkeypatch):
    def wrong_but_in_float64(x):
        return x if x.dtype == torch.float64 else 1.1 * x

    monkeypatch.setattr(selfcheck, "_CASES", {"broken": (wrong_but_in_float64, [(4, 4)])})
    status, output, _ = command("doctor")
    assert status == 1 and "FAILED  broken" in output and "SURESTEP_KERNELS=torch" in output


def test_doctor_explains_onediffs_variables_but_shows_no_value(command, monkeypatch):
    monkeypatch.setattr(selfcheck, "_CASES", {})
    for name in ("ONEFLOW_CONV_ALLOW_HALF_PRECISION_ACCUMULATION", "ONEDIFF_DEBUG", "NEXFORT_NEW"):
        monkeypatch.setenv(name, "secret")
    status, output, _ = command("doctor")
    assert status == 0 and "secret" not in output and "ONEDIFF_DEBUG: if true" in output
    assert (
        "ACCUMULATION: no effect: surestep always accumulates" in output
        and "NEXFORT_NEW: no effect" in output
    )


@pytest.fixture(scope="module")
def flux_configs(tmp_path_factory):
    """FLUX.1's transformer, with no weights."""
    folder = tmp_path_factory.mktemp("flux")
    with torch.device("meta"):
        diffusers.FluxTransformer2DModel(guidance_embeds=True).save_config(folder / "transformer")
        diffusers.AutoencoderKL().save_config(folder / "vae")
    transformers.T5Config(num_layers=2).save_pretrained(folder / "text_encoder_2")
    index = {
        "_class_name": "FluxPipeline",
        "transformer": ["diffusers", "FluxTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "text_encoder_2": ["transformers", "T5EncoderModel"],
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "image_encoder": [None, None],
        "extra": ["their_code", "Extra"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(
    ("vram", "resident", "streamed", "quantized"),
    [
        ("80GiB", "fits", "whole denoiser", "whole denoiser"),
        ("22GiB", "does not fit", r"copies [34]\.\d GiB", "whole denoiser"),
        ("1GiB", "does not fit", "at least 1.7 GiB", r"at least 1\.\d GiB"),
    ],
)
def test_doctor_says_what_fits_from_the_configs(command, flux_configs, vram, resident, streamed, quantized):
    status, output, _ = command("doctor", flux_configs, "--vram", vram)
    assert status == 0 and re.search(r"transformer +22\.2 GiB +11\.\d GiB", output)
    assert "extra is not counted" in output and "scheduler" not in output
    options = (r'to\("cuda"\) +', 'vram="auto" .*', 'quantize="auto" .*')
    for option, verdict in zip(options, (resident, streamed, quantized), strict=True):
        assert re.search(f"{option}({verdict})", output)


def test_doctor_refuses_what_it_cannot_plan_for(assert_refused, flux_configs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_refused("doctor", flux_configs, saying="--vram 24GiB")
    assert_refused("doctor", flux_configs, "--vram", "24", saying="must be a size")
    assert_refused("doctor", "--vram", "24GiB", saying="needs a model")
    assert_refused("doctor", flux_configs / "vae", "--vram", "24GiB", saying="not a diffusers pipeline")
