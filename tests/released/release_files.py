"""What a release stores and offers. Run it under that release to pin it, and never rewrite a pinned folder.

PYTHONPATH=RELEASE/src:RELEASE/compat/src:tests python tests/released/release_files.py tests/released/COMMIT
"""

import importlib
import inspect
import json
import lzma
import os
import pickle
import pkgutil
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from unittest import mock

import diffusers
import safetensors.torch
import tiny_pipelines
import torch
import typer.main
from seeding import noise, seeded

import surestep
from surestep.cli.app import app
from surestep.train.config.flags import _parser

NARROW = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
JOBS = [
    "a cat",
    "a cat",
    "Ein Fuchs, très grand: 狐",
    {"prompt": "a dog", "steps": 1, "size": "24x16", "seed": 7, "count": 2},
    {"prompt": "a sketch", "image": "start.ppm", "steps": 3},
    {"prompt": "a bird", "out": "first.png"},
]
# Not a folder here, since the names hold a local model's absolute path.
JOBS_COMMAND = ("generate", "a-studio/a-model", "--prompts", "jobs.jsonl", "--steps=2", "--size=16x16")
COMPAT_PACKAGES = ("onediff", "onediffx", "oneflow", "nexfort")


def unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    settings = {"cross_attention_dim": 8, "attention_head_dim": 1, "mid_block_type": None, "sample_size": 8}
    return seeded(diffusers.UNet2DConditionModel, **NARROW, **blocks, **settings)


def pipeline():
    """With no text encoder, whose pickle would tie the files to one release of transformers."""
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    vae = seeded(diffusers.AutoencoderKL, **NARROW)
    pipe = diffusers.StableDiffusionPipeline(vae, None, None, unet(), scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def video_vae():
    return seeded(diffusers.AutoencoderKLWan, base_dim=2, z_dim=2, dim_mult=[1, 1], num_res_blocks=1,
                  temperal_downsample=[True])  # fmt: skip


def run_unet(model):
    inputs = noise(1, 4, 8, 8), torch.tensor(500), noise(1, 3, 8)
    return model(*(tensor.to(model.device) for tensor in inputs)).sample


def run_pipeline(pipe):
    embeddings = {"prompt_embeds": noise(1, 3, 8), "negative_prompt_embeds": noise(1, 3, 8, seed=1)}
    return pipe(**embeddings, latents=noise(1, 4, 8, 8), num_inference_steps=3, output_type="pt")[0]


def run_vae(vae):
    return vae(noise(1, 3, 3, 8, 8).to(vae.device)).sample


RUNS = {
    "pipeline": run_pipeline,
    "fp8": run_unet,
    "causal-vae": run_vae,
    "low-memory-vae": run_vae,
    "deployable-module": run_unet,
}


@contextmanager
def prepared_jobs():
    """In the current folder, with a tiny pipeline in the Hub's place."""
    tiny_pipelines.sd().save_pretrained("model")
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, JOBS)))
    Path("start.ppm").write_bytes(b"P6 16 16 255\n" + bytes(range(256)) * 3)
    with (
        mock.patch("huggingface_hub.hf_hub_download", return_value="model/model_index.json"),
        mock.patch.object(diffusers.DiffusionPipeline, "download", return_value="model"),
    ):
        yield


def compat_modules():
    for package in COMPAT_PACKAGES:
        root = Path(importlib.import_module(package).__file__).parent
        for file in sorted(root.rglob("*.py")):
            yield ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")


def _is_public(name):
    """The two are helpers that a module imports for its own use."""
    return not name.startswith("_") and name not in ("quantising", "caching")


def public_names():
    """As `module:name`, with the members that our classes define."""
    for name in ("surestep", "surestep.lora", *compat_modules()):
        module = importlib.import_module(name)
        for key in getattr(module, "__all__", None) or [key for key in vars(module) if _is_public(key)]:
            value = getattr(module, key)
            home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", name)
            if hasattr(module, "__all__") or home == name or home.startswith("surestep_onediff"):
                yield f"{name}:{key}", value
                if inspect.isclass(value) and value.__module__.startswith(("surestep", *COMPAT_PACKAGES)):
                    members = [member for member in vars(value) if not member.startswith("_")]
                    yield from ((f"{name}:{key}.{member}", getattr(value, member)) for member in members)
    for name in ("surestep.cli.app:main", "onediff:__version__"):
        yield name, pkgutil.resolve_name(name)


def parameters_of(value):
    """Each as its name, its kind, and its default where that is plain."""
    is_ours = getattr(value, "__module__", "").startswith(("surestep", *COMPAT_PACKAGES))
    if not (is_ours and (inspect.isfunction(value) or (inspect.isclass(value) and is_dataclass(value)))):
        return []

    def default(parameter):
        if parameter.default is parameter.empty:
            return "required"
        return repr(parameter.default) if type(parameter.default).__module__ == "builtins" else "optional"

    listed = inspect.signature(value).parameters.values()
    return [[each.name, each.kind.name, default(each)] for each in listed if each.name[0] != "_"]


def command_flags():
    commands = typer.main.get_command(app).commands
    flags = {name: [flag for each in own.params for flag in each.opts] for name, own in commands.items()}
    return flags | {"train-vae": list(_parser()._option_string_actions)}


def write_release(folder):
    from onediff.infer_compiler import oneflow_compile
    from surestep.bench import catalogue
    from surestep.generation import job_lists

    targets = {
        "pipeline": surestep.accelerate(pipeline(), step_cache=2, ignore="vae.encoder"),
        "fp8": surestep.accelerate(unet(), fp8=True, strict=True),
        "causal-vae": surestep.accelerate(video_vae()),
        "low-memory-vae": surestep.low_memory(video_vae()),
        "deployable-module": oneflow_compile(unet()),
    }
    outputs = {name: RUNS[name](target).contiguous() for name, target in targets.items()}
    safetensors.torch.save_file(outputs, folder / "outputs.safetensors")
    for name, target in targets.items():
        (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(target)))

    # A CPU compiles no kernel, so Triton's cache gets a placeholder under the name of one.
    os.environ["TRITON_CACHE_DIR"] = "cache"
    Path("cache/KEY").mkdir(parents=True)
    for name in ("__grp__layer_norm_kernel.json", "layer_norm_kernel.json", "layer_norm_kernel.cubin"):
        Path("cache/KEY", name).write_text("{}")
    run_pipeline(seen := surestep.accelerate(pipeline()))
    surestep.save_warmup(seen, folder / "warmup.zip")

    with prepared_jobs():
        app(JOBS_COMMAND, standalone_mode=False)
    surface = {
        "names": {name: parameters_of(value) for name, value in public_names()},
        "flags": command_flags(),
        "job keys": list(job_lists._KEYS),
        "bench names": [*catalogue.PRESETS, *catalogue.WORKLOADS],
        "bench peers": list(catalogue.PEERS),
        "job files": sorted(os.listdir("surestep-out")),
    }
    (folder / "surface.json").write_text(json.dumps(surface, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.chdir(scratch)
        write_release(target)
