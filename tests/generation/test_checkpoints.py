"""Each layout of a model gives the image that its folder gives."""

import re
import shutil
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import tiny_pipelines
import torch
from safetensors.torch import save_file

import surestep
from surestep import SurestepError
from surestep.generation import hub
from surestep.generation.checkpoints import open_checkpoint
from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup

CPU = {"default": torch.float32}
# From diffusers' names to Stable Diffusion's own, for the tiny pipeline.
UNET_NAMES = {
    r"^time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).conv1": r"\1.in_layers.2",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"(resnets.\d).conv2": r"\1.out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    r"down_blocks.(\d).(\w)\w+.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'a')}",
    r"up_blocks.(\d).(\w)\w+.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'a')}",
    r"mid_block.(\w)\w+.(\d)": lambda m: f"middle_block.{2 * int(m[2]) + (m[1] == 'a')}",
    "^": "model.diffusion_model.",
}
VAE_NAMES = {
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    r"up_blocks.(\d)": lambda m: f"up.{1 - int(m[1])}",
    "down_blocks": "down",
    r"samplers\.0": "sample",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    "mid_block.attentions.0": "mid.attn_1",
    "resnets": "block",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_([qkv])": r"\1",
    "^": "first_stage_model.",
}
TEXT_NAMES = {r"^(text_model\.)?": "cond_stage_model.transformer.text_model."}


def renamed(part, names):
    weights = part.state_dict()
    for pattern, replacement in names.items():
        weights = {re.sub(pattern, replacement, key): weight for key, weight in weights.items()}
    return weights


def assert_same_weights(loaded, pipe, dtype=torch.float32):
    for name, part in pipe.components.items():
        if isinstance(part, torch.nn.Module):
            expected = {key: weight.to(dtype) for key, weight in part.state_dict().items()}
            torch.testing.assert_close(getattr(loaded, name).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.diffusers("0.36")
def test_a_whole_pipeline_in_one_file(saved, tmp_path, monkeypatch):
    pipe, file = tiny_pipelines.sd(), tmp_path / "model.safetensors"
    weights = (
        renamed(pipe.unet, UNET_NAMES) | renamed(pipe.vae, VAE_NAMES) | renamed(pipe.text_encoder, TEXT_NAMES)
    )
    save_file(weights | {"v_pred": torch.zeros(0)}, file)
    shutil.copytree(saved("sd"), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    loaded = open_checkpoint(str(file), str(tmp_path / "configs")).load({"default": torch.float16})
    assert_same_weights(loaded, pipe, torch.float16)
    assert loaded.scheduler.config.prediction_type == "v_prediction"
    monkeypatch.setattr(hub, "find", lambda *_: tmp_path / "configs/model_index.json")
    assert open_checkpoint(str(file)).repository.endswith("/stable-diffusion-v1-5")


@pytest.mark.diffusers("0.36")
def test_a_denoiser_in_one_file_gets_the_other_parts_of_its_base(saved, tmp_path):
    pipe, file = tiny_pipelines.sd(), tmp_path / "unet.safetensors"
    pipe.unet.conv_in.weight.data += 1
    weights = renamed(pipe.unet, UNET_NAMES)
    save_file(weights, file)
    assert_same_weights(open_checkpoint(str(file), saved("sd")).load(CPU), pipe)
    del weights["model.diffusion_model.out.2.bias"]
    save_file(weights, file)
    with pytest.raises(SurestepError, match=r"unet\.safetensors"):
        open_checkpoint(str(file), saved("sd")).load(CPU)


@pytest.mark.diffusers("0.36")
@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("lora_unet_a.lora_down.weight", "is a LoRA"),
        ("double_blocks.0.img_attn.qkv.scale_weight", "quantized by another tool"),
        ("decoder.conv_in.weight", "name its base with --config"),
        (None, "cannot load a.safetensors"),
    ],
)
def test_a_file_that_is_no_model_is_named(key, message, assert_refused):
    save_file({key or "a": torch.zeros(4)}, "a.safetensors")
    if key is None:
        Path("a.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-3])
    assert_refused("generate", "a.safetensors", "--prompt", "a", saying=message)


@pytest.mark.parametrize("file", ["text_encoder/model.safetensors", "unet/config.json", "model_index.json"])
def test_a_damaged_file_is_no_traceback(file, command, saved):
    path = Path(shutil.copytree(saved("sd"), "model"), file)
    path.write_bytes(path.read_bytes()[:50])
    status, _, errors = command("generate", "model", "--prompt", "a")
    assert status == 1 and re.match("surestep: cannot (load|read) model", errors.splitlines()[-1])


@pytest.mark.diffusers("0.43")
def test_a_modular_pipeline(saved, photo, tmp_path):
    modular = diffusers.ModularPipeline.from_pretrained(saved("sdxl"))
    modular.load_components()
    modular.save_pretrained(str(tmp_path))
    assert not (tmp_path / "model_index.json").exists()
    runner, steps = Runner(Setup(str(tmp_path), device="cpu"), print), []
    request = Request("", "a cat", steps=2, size=(16, 16), guidance=20.0, scheduler="ddim")
    [[made]] = runner.run(request, lambda *step: steps.append(step)).clips
    settings = {"prompt": "a cat", "num_inference_steps": 2, "height": 16, "width": 16, "output": "images"}
    modular.update_components(
        scheduler=diffusers.DDIMScheduler.from_config(modular.scheduler.config, clip_sample=False)
    )
    distances = []
    for guider in (modular.guider, modular.guider.new(guidance_scale=20.0)):
        modular.update_components(guider=guider)
        [expected] = modular(generator=torch.Generator().manual_seed(0), **settings)
        distances.append(max(abs(a - b) for a, b in zip(made.tobytes(), expected.tobytes(), strict=True)))
    assert distances[0] > 3 and distances[1] <= 1 and steps == [(1, 2), (2, 2)]
    assert surestep.report(runner.pipe).parts["unet"].fast_calls == 4
    assert runner.run(Request("", "a cat", photo, steps=2, strength=0.6)).clips[0][0].size == (16, 16)


PLAIN = ["unet/model.safetensors", "vae/model.safetensors"]
HALF = ["unet/model.fp16-00001-of-00002.safetensors", "vae/model.fp16.safetensors"]


@pytest.mark.parametrize(
    ("offered", "cached", "dtype", "variant"),
    [
        (PLAIN + HALF, [], "fp16", "fp16"),
        (PLAIN + HALF, [], "fp32", None),
        (PLAIN + HALF, [], "bf16", None),
        (PLAIN + HALF, PLAIN, "fp16", None),
        (HALF, [], "fp32", "fp16"),
        (PLAIN[1:] + HALF[:1], [], "bf16", "fp16"),
        ([*PLAIN, "whole.fp16.safetensors"], [], "fp16", None),
        (None, HALF, "fp32", "fp16"),
    ],
)
def test_the_variant_suits_the_dtype_and_what_exists(offered, cached, dtype, variant, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: list(offered))  # None is no connection.
    for name in cached:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert hub.choose_variant("someone/model", tmp_path, ["unet", "vae"], dtype) == variant


def test_a_hub_model_with_only_fp16_fetches_and_loads_that(tmp_path, monkeypatch):
    pipe, asked = tiny_pipelines.ddpm(), []
    pipe.save_pretrained(tmp_path / "hub", variant="fp16")
    index = shutil.copy(tmp_path / "hub/model_index.json", tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: index)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: HALF)
    monkeypatch.setattr(
        diffusers.DDIMPipeline, "download", lambda _, variant: asked.append(variant) or tmp_path / "hub"
    )
    assert_same_weights(open_checkpoint("someone/model").load(CPU), pipe)
    assert asked == ["fp16"]


def test_a_failed_download_gives_its_cause():
    def download(local_files_only=False):
        raise FileNotFoundError("it is not in the cache") from OSError(28, "No space left on device")

    with pytest.raises(SurestepError, match=r"cannot load a/b: the download failed .* No space left"):
        hub.fetch(download, "cannot load a/b")
