"""Compare the images a second of `surestep serve` and `generate --prompts` with those of a bare loop.

    python scripts/bench_serving.py --json serving.json

The bare loop calls the accelerated pipeline, and neither encodes nor writes its images. Without --model,
all three run SDXL with random weights, which takes 7 GB in the temporary folder.
"""

import argparse
import json
import platform
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.client import HTTPConnection
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from surestep.bench.models import default_dtype, seeded_init
from surestep.bench.pipelines import build_pipeline
from surestep.generation.request import parse_size
from surestep.generation.runner import Runner, Setup
from surestep.utils.distributed import select_device

# Images that are made before the clock starts.
WARM_UP = 4
# The width, layers and heads of SDXL's two text encoders.
TEXT_ENCODERS = ((768, 12, 12), (1280, 32, 20))


def save_random_sdxl(folder: Path) -> None:
    device = select_device()
    dtype = default_dtype(device)
    parts = build_pipeline("sdxl-pipeline", device, dtype).target.components
    letters = (letter + ending for letter in string.ascii_lowercase for ending in ("", "</w>"))
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    classes = (transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection)
    for suffix, cls, (width, layers, heads) in zip(("", "_2"), classes, TEXT_ENCODERS, strict=True):
        config = transformers.CLIPTextConfig(
            hidden_size=width,
            projection_dim=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            bos_token_id=0,
            eos_token_id=1,
        )
        with seeded_init(dtype, device):
            parts[f"text_encoder{suffix}"] = cls(config)
        parts[f"tokenizer{suffix}"] = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False).save_pretrained(folder / "sdxl")


def prompts_of(args: argparse.Namespace) -> list[str]:
    return [f"a lighthouse at dusk {'a' * (index % 20)}" for index in range(WARM_UP + args.images)]


def start(command: str, args: argparse.Namespace, *words: Any) -> "subprocess.Popen[str]":
    words = (args.model, "--size", args.size, "--steps", args.steps, *words)
    argv = [sys.executable, "-m", "surestep", command, *map(str, words)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def bare_loop(args: argparse.Namespace, folder: Path) -> list[float]:
    """Like the other methods, it returns the time at which each image was done."""
    runner = Runner(Setup(args.model), print)
    runner.load()
    runner.pipe.set_progress_bar_config(disable=True)
    size = dict(zip(("width", "height"), parse_size(args.size) or (), strict=True))
    times = []
    for seed, prompt in enumerate(prompts_of(args)):
        runner.pipe(
            prompt, num_inference_steps=args.steps, generator=torch.Generator().manual_seed(seed), **size
        )
        times.append(time.perf_counter())
    return times


def generate(args: argparse.Namespace, folder: Path) -> list[float]:
    jobs = folder / "jobs.json"
    jobs.write_text(
        json.dumps([{"prompt": text, "seed": seed} for seed, text in enumerate(prompts_of(args))])
    )
    with start("generate", args, "--prompts", jobs, "--out", folder / "out") as process:
        return [time.perf_counter() for line in process.stdout or () if ": wrote " in line]


def serve(args: argparse.Namespace, folder: Path) -> list[float]:
    def fetch(seed: int, prompt: str) -> float:
        connection = HTTPConnection("127.0.0.1", port)
        body = json.dumps({"prompt": prompt, "seed": seed})
        connection.request("POST", "/v1/images/generations", body, {"Authorization": "Bearer bench"})
        answer = json.load(connection.getresponse())
        connection.close()
        if "data" not in answer:
            sys.exit(f"a request failed: {answer}")
        return time.perf_counter()

    words = ("--port", 0, "--api-key", "bench", "--queue", 2 * args.clients, "--data", folder / "data")
    with start("serve", args, *words) as process, ThreadPoolExecutor(args.clients) as clients:
        try:
            ready = (re.match(r"Ready at .*:(\d+)", line) for line in process.stdout or ())
            if not (port := next((int(match[1]) for match in ready if match), 0)):
                sys.exit("the server did not start")
            prompts = prompts_of(args)
            return sorted(clients.map(fetch, range(len(prompts)), prompts))
        finally:
            process.terminate()


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that each method has the GPU to itself."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    methods = {"generate": generate, "serve": serve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a text-to-image pipeline in place of SDXL")
    parser.add_argument("--size", default="1024x1024")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--images", type=int, default=32, help="timed images for each method")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--only", choices=methods, help="compare only this with the bare loop")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    results = {name: getattr(args, name) for name in ("size", "steps", "images", "clients")}
    results["model"] = Path(args.model).name if args.model else "SDXL with random weights"
    rates: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.model is None:
            in_new_process(save_random_sdxl, folder)
            args.model = str(folder / "sdxl")
        for method in ("bare loop", *([args.only] if args.only else methods)):
            times = (
                methods[method](args, folder)
                if method in methods
                else in_new_process(bare_loop, args, folder)
            )
            if len(times) != WARM_UP + args.images:
                sys.exit(f"{method} made {len(times)} of {WARM_UP + args.images} images")
            rates[method] = rate = args.images / (times[-1] - times[WARM_UP - 1])
            print(
                f"{method}: {rate:.3f} images/s, {rate / rates['bare loop']:.3f} of the bare loop", flush=True
            )
    if args.json:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
        results |= {"device": device, "torch": torch.__version__, "images_per_second": rates}
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
