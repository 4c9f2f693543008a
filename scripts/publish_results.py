"""Write the README's figures and chart, and the tables of docs/benchmarks.md, from benchmarks/*.json."""

import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from surestep.bench.catalogue import GENERIC, MAIN, PIPELINES, STREAMING, SWITCHING, TRAINING, WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "docs" / "speed.svg"
GPU_RESULTS = "h[12]00-*.json"
COLOURS = {"eager": "#b8bec6", "compile": "#e8a33d", "surestep": "#2166ac"}
LABELS = {"eager": "eager", "compile": "torch.compile", "surestep": "surestep", "no-graphs": "`graphs=False`"}
LOSSY = {"step-cache": "`step_cache=3`", "fp8": "FP8", "int8": "INT8", "torchao": "torchao, compiled"}
LOSSY |= {"8bit-attention": "8-bit attention", "all-8bit": "8-bit attention and FP8"}
LOSSY |= {"compile": "none, but torch.compile"}
# Assumed for sixteen lanes, which signal at 29.3 GiB/s.
PCIE4_GIB_PER_S = 24
Results = dict[str, dict[str, Any]]


def read_results(pattern: str) -> Results:
    found: Results = {}
    for file in sorted((ROOT / "benchmarks").glob(pattern)):
        results = json.loads(file.read_text())
        gpu = re.search(r"H[12]00|$", results["machine"]["device"])[0]
        found |= {name: methods | {"gpu": gpu} for name, methods in results["workloads"].items()}
    return {name: found[name] for name in WORKLOADS if name in found}


def read_lines(name: str) -> list[Any]:
    return [json.loads(line) for line in (ROOT / "benchmarks" / name).read_text().splitlines()]


def bar_heights(results: Results, method: str) -> list[float]:
    return [results[name]["compile"]["ms"] / results[name][method]["ms"] for name in MAIN]


def draw_chart(results: Results) -> None:
    import matplotlib.pyplot as plt  # Here, since the tests need only the figures.

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "surestep", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, (method, colour) in enumerate(COLOURS.items()):
        speeds = bar_heights(results, method)
        places = [index + 0.27 * (place - 1) for index in range(len(MAIN))]
        axes.bar_label(axes.bar(places, speeds, 0.27, color=colour, label=LABELS[method]), fmt="%.2f")
    axes.set_xticks(range(len(MAIN)), [f"{name}\n{results[name]['gpu']}" for name in MAIN])
    axes.set_ylabel("speed relative to torch.compile")
    axes.set_title("One call in fp16, random weights. Higher is faster.")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def table(results: Results, columns: dict[str, Any]) -> str:
    if any(methods["gpu"] for methods in results.values()):
        columns = {"GPU": lambda methods: methods["gpu"]} | columns
    rows = [["Workload", *columns], ["---", *["--:"] * len(columns)]]
    rows += [
        [f"`{name}`", *(cell(methods) for cell in columns.values())] for name, methods in results.items()
    ]
    return as_markdown(rows)


def as_markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def figure_of(method: str, key: str, form: str) -> Any:
    return lambda methods: form.format(methods[method][key]) if key in methods.get(method, ()) else ""


def ratio_to(peer: str) -> Any:
    return lambda methods: (
        f"{methods[peer]['ms'] / methods['surestep']['ms']:.2f}×" if peer in methods else ""
    )


def gib_of(method: str, key: str) -> Any:
    return lambda methods: f"{methods[method][key] / 1024:.1f}" if method in methods else ""


def beside_eager(results: Results, eager: str) -> str:
    columns = {}
    for method, label in (("surestep", ""), ("eager", f"{eager}: ")):
        columns[f"{label}ms"] = figure_of(method, "ms", "{:.0f}")
        columns[f"{label}GiB allocated"] = gib_of(method, "allocated_mib")
        columns[f"{label}GiB reserved"] = gib_of(method, "peak_mib")
    return table(results, columns | {f"Over {eager}": ratio_to("eager")})


def lossy_table() -> str:
    rows = [["Workload", "Option", "GPU", "Exact, ms", "ms", "Over exact", "Exact, MiB", "MiB", "Distance"]]
    rows.append(["---", "---", *["--:"] * 7])
    for pattern in ("lossy-*h200.json", "lossy-*h100.json"):
        for name, methods in read_results(pattern).items():
            for method in filter(methods.get, LOSSY):
                exact, own = methods["surestep"], methods[method]
                times = f"{exact['ms']:.1f}", f"{own['ms']:.1f}", f"{exact['ms'] / own['ms']:.2f}×"
                peaks = f"{exact['peak_mib']:.0f}", f"{own['peak_mib']:.0f}"
                distance = figure_of(method, "distance", "{:.1e}")(methods)
                rows.append([f"`{name}`", LOSSY[method], methods["gpu"], *times, *peaks, distance])
    return as_markdown(rows)


def streaming_table(results: Results) -> str:
    def slowdown(methods: Any) -> str:
        return f"{methods['surestep']['ms'] / methods['resident']['ms']:.2f}×"

    return table(
        results,
        {
            "Resident, ms": figure_of("resident", "ms", "{:.0f}"),
            "`vram`, ms": figure_of("surestep", "ms", "{:.0f}"),
            "Time over resident": slowdown,
            "GiB reserved": gib_of("surestep", "peak_mib"),
            "diffusers, ms": figure_of("group-offload", "ms", "{:.0f}"),
            "Speed over diffusers": ratio_to("group-offload"),
        },
    )


def copies_table(results: Results) -> str:
    """For single steps, where the copies are all that a slower bus can change."""

    def on_pcie4(methods: Any) -> str:
        own = methods["surestep"]
        return f"{max(own['ms'], 1000 * own['streamed_gib'] / PCIE4_GIB_PER_S):.0f}"

    return table(
        {name: methods for name, methods in results.items() if STREAMING[name].workload != "flux-image"},
        {
            "GiB copied in a step": figure_of("surestep", "streamed_gib", "{:.1f}"),
            "Measured copy rate, GiB/s": figure_of("surestep", "copy_gib_per_s", "{:.1f}"),
            "Predicted for PCIe 4, ms": on_pcie4,
        },
    )


def tables(gpu: Results, cpu: Results) -> dict[str, str]:
    def across(key: str, form: str, methods: Any = tuple(LABELS)) -> dict[str, Any]:
        return {LABELS[method]: figure_of(method, key, form) for method in methods}

    training, switching, streaming = (
        {name: gpu[name] for name in gpu if name in kind} for kind in (TRAINING, SWITCHING, STREAMING)
    )
    gpu = {name: methods for name, methods in gpu.items() if name not in training | switching | streaming}
    ratios = {"Over torch.compile": ratio_to("compile"), "Over eager": ratio_to("eager")}
    starts = across("first_call_s", "{:.1f}", COLOURS) | {
        "surestep, warm cache": figure_of("surestep", "warm_first_call_s", "{:.1f}"),
        "New size, extra": figure_of("surestep", "new_size_s", "{:.2f}"),
        "Kernels compiled for it": figure_of("surestep", "new_size_kernels", "{}"),
    }
    on_cpu = across("ms", "{:.0f}", ("eager", "surestep")) | {"Over eager": ratio_to("eager")}
    return {
        "time": table(gpu, across("ms", "{:.1f}") | ratios),
        "start": table(gpu, starts),
        "memory": table(gpu | read_results("memory-*.json"), across("peak_mib", "{:.0f}")),
        "lossy": lossy_table(),
        "streaming": streaming_table(streaming),
        "copies": copies_table(streaming),
        "distance": table(gpu, across("distance", "{:.2e}", COLOURS)),
        "training": beside_eager(training, "diffusers"),
        "switching": beside_eager(switching, "PEFT"),
        "cpu": table(cpu, on_cpu | {"Distance": figure_of("surestep", "distance", "{:.1e}")}),
        "learning": learning_table(),
        "all-options": all_options_table(),
        "serving": serving_table(),
        "comfyui": comfyui_table(),
    }


def all_options_table() -> str:
    rows = [["Model", "eager, s", "surestep, s", "All options, s", "Over eager", "All options, GiB reserved"]]
    rows.append(["---", *["--:"] * 5])
    for own in read_lines("all-options-h200.jsonl"):
        eager, exact, lossy = (own[method]["ms"] / 1000 for method in ("eager", "surestep", "all-options"))
        times = (f"{seconds:.2f}" for seconds in (eager, exact, lossy))
        peak = gib_of("all-options", "peak_mib")(own)
        rows.append([f"`{own['workload']}`", *times, f"{eager / lossy:.1f}×", peak])
    return as_markdown(rows)


def serving_table() -> str:
    rates = json.loads((ROOT / "benchmarks" / "serving-h200.json").read_text())["images_per_second"]
    rows = [["Method", "Images a second", "Over the bare loop"], ["---", "--:", "--:"]]
    rows += [[name, f"{rate:.3f}", f"{rate / rates['bare loop']:.2f}×"] for name, rate in rates.items()]
    return as_markdown(rows)


def comfyui_table() -> str:
    rows = [["Workload", "ComfyUI, ms", "Node, ms", "Speed", "ComfyUI, MiB", "Node, MiB", "Distance"]]
    rows.append(["---", *["--:"] * 6])
    for own in read_lines("comfyui-h200.jsonl"):
        times, peaks = ([f"{own[by][key]:.0f}" for by in ("core", "node")] for key in ("ms", "peak_mib"))
        distance = own.get("distance") or own["node"]["distance_from_untiled"]
        rows.append([f"`{own['workload']}`", *times, f"{own['speedup']:.2f}×", *peaks, f"{distance:.1e}"])
    return as_markdown(rows)


def learning_table() -> str:
    points = json.loads((ROOT / "benchmarks" / "learning-curve.json").read_text())["psnr"]
    rows = [["Updates", *(str(point["updates"]) for point in points)], ["---", *["--:"] * len(points)]]
    for method, label in (("surestep", "surestep"), ("plain", "Plain autograd")):
        rows.append([label, *(f"{point[method]:.1f}" for point in points)])
    return as_markdown(rows)


def headline(gpu: Results) -> str:
    """The README's figures. Each is a cell of a table, or a ratio of two cells in one row."""
    memory = gpu | read_results("memory-*.json")
    lossy = read_results("lossy-*h100.json") | read_results("lossy-*h200.json")
    calls = [name for name in gpu if "compile" in gpu[name] and name not in PIPELINES + GENERIC]
    vaes = [name for name in calls if "vae" in name]

    def speed(name: str, baseline: str) -> float:
        return gpu[name][baseline]["ms"] / gpu[name]["surestep"]["ms"]

    def seconds(name: str, method: str) -> float:
        return gpu[name][method]["ms"] / 1000

    def start(method: str) -> str:
        return span((gpu[name][method]["first_call_s"] for name in calls), ".0f")

    def saving(name: str) -> float:
        return 1 - memory[name]["surestep"]["peak_mib"] / memory[name]["eager"]["peak_mib"]

    def excess(name: str) -> float:
        return memory[name]["surestep"]["peak_mib"] - memory[name]["eager"]["peak_mib"]

    def gain(name: str, option: str) -> float:
        return lossy[name]["surestep"]["ms"] / lossy[name][option]["ms"]

    errors = (gpu[name]["surestep"]["distance"] / gpu[name]["eager"]["distance"] for name in calls)
    flux = lossy["flux-transformer"]
    items = [
        f"**Speed.** One call of a denoiser or VAE is {span((speed(n, 'compile') for n in calls), '.1f')} "
        f"times as fast as with `torch.compile`. An SDXL image takes "
        f"{seconds('sdxl-pipeline', 'surestep'):.1f} s instead of {seconds('sdxl-pipeline', 'eager'):.1f} s "
        f"in eager PyTorch, and an SVD-XT video {seconds('svd-pipeline', 'surestep'):.1f} s instead of "
        f"{seconds('svd-pipeline', 'eager'):.1f} s.",
        f"**Small GPUs.** With VRAM capped at 20 GiB, a FLUX step in bf16 takes "
        f"{1 / speed('flux-20gib', 'resident') - 1:.0%} longer than with all its weights on the GPU. In "
        f"22 GiB, a whole FLUX image is {speed('flux-image-22gib', 'group-offload'):.1f} times as fast as "
        "with diffusers' group offloading.",
        f"**Startup.** A model's first call takes {start('surestep')} s, where `torch.compile` takes "
        f"{start('compile')} s.",
        f"**VRAM.** The VAEs take {span(map(saving, vaes), '.0%')} less than in eager, and SVD's UNet "
        f"{saving('svd-unet'):.0%} less. A UNet in a CUDA graph takes up to "
        f"{max(map(excess, ('sd15-unet', 'sdxl-unet'))):.0f} MiB more, or {excess('sdxl-controlnet'):.0f} "
        "MiB more with a ControlNet.",
        f"**Accuracy.** A call's distance from an fp32 reference is {span(errors, '.1f')} times eager's.",
        f"**Lossy options.** `step_cache=3` makes SDXL a further {gain('sdxl-pipeline', 'step-cache'):.1f} "
        f"times as fast. `fp8=True` makes FLUX's transformer {gain('flux-transformer', 'fp8'):.1f} times as "
        f"fast, in {flux['fp8']['peak_mib'] / 1024:.1f} GiB instead of "
        f"{flux['surestep']['peak_mib'] / 1024:.1f} GiB. Both change the image.",
        "**Training.** CogVideoX's VAE trains on 49 frames of 256² with "
        f"{gpu['train-49']['surestep']['allocated_mib'] / 1024:.1f} GiB allocated. With only the L1 and KL "
        f"losses, an update is {speed('train-l1-kl', 'eager'):.1f} times as fast as diffusers' with gradient "
        "checkpointing.",
    ]
    return "\n".join(textwrap.fill(item, 118, initial_indent="- ", subsequent_indent="  ") for item in items)


def span(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    return f"{ordered[0]:{form}} to {ordered[-1]:{form}}"


def fill(page: Path, parts: dict[str, str]) -> str:
    """The page's text, with each part between its `<!-- name -->` and `<!-- /name -->`."""
    text = page.read_text(encoding="utf-8")
    for name, content in parts.items():
        opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        before, _, rest = text.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"{page.name} needs the lines {opening.strip()} and {closing}")
        text = f"{before}{opening}{content}\n{closing}{after}"
    return text


def pages(gpu: Results) -> dict[Path, str]:
    """The text that each page should have."""
    parts = {
        ROOT / "README.md": {"headline": headline(gpu)},
        ROOT / "docs" / "benchmarks.md": tables(gpu, read_results("cpu-*.json")),
    }
    return {page: fill(page, own) for page, own in parts.items()}


def main() -> None:
    gpu = read_results(GPU_RESULTS)
    draw_chart(gpu)
    for page, text in pages(gpu).items():
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
