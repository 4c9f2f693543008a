"""Redraw docs/speed.svg and rewrite the tables in docs/benchmarks.md from the files in benchmarks/."""

import json
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from surestep.bench.catalogue import MAIN, SWITCHING, TRAINING, WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
COLOURS = {"eager": "#b8bec6", "compile": "#e8a33d", "surestep": "#2166ac"}
LABELS = {"eager": "eager", "compile": "torch.compile", "surestep": "surestep", "no-graphs": "`graphs=False`"}
LOSSY = {"step-cache": "`step_cache=3`", "fp8": "`fp8=True`", "torchao": "torchao, compiled"}
Results = dict[str, dict[str, Any]]


def read_results(pattern: str) -> Results:
    found: Results = {}
    for file in sorted((ROOT / "benchmarks").glob(pattern)):
        found |= json.loads(file.read_text())["workloads"]
    return {name: found[name] for name in WORKLOADS if name in found}


def draw_chart(results: Results) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "surestep", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, (method, colour) in enumerate(COLOURS.items()):
        speeds = [results[name]["compile"]["ms"] / results[name][method]["ms"] for name in MAIN]
        places = [index + 0.27 * (place - 1) for index in range(len(MAIN))]
        axes.bar_label(axes.bar(places, speeds, 0.27, color=colour, label=LABELS[method]), fmt="%.2f")
    axes.set_xticks(range(len(MAIN)), MAIN)
    axes.set_ylabel("speed relative to torch.compile")
    axes.set_title("One call on an H100, fp16, random weights. Higher is faster.")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


def table(results: Results, columns: dict[str, Any]) -> str:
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


def lossy_table(results: Results) -> str:
    rows = [["Workload", "Option", "Exact, ms", "ms", "Over exact", "Exact, MiB", "MiB", "Distance"]]
    rows.append(["---", "---", *["--:"] * 6])
    for name, methods in results.items():
        for method, option in LOSSY.items():
            if own := methods.get(method):
                exact = methods["surestep"]
                times = f"{exact['ms']:.1f}", f"{own['ms']:.1f}", f"{exact['ms'] / own['ms']:.2f}×"
                peaks = f"{exact['peak_mib']:.0f}", f"{own['peak_mib']:.0f}"
                rows.append([f"`{name}`", option, *times, *peaks, f"{own['distance']:.1e}"])
    return as_markdown(rows)


def tables(gpu: Results, cpu: Results) -> dict[str, str]:
    def across(key: str, form: str, methods: Any = tuple(LABELS)) -> dict[str, Any]:
        return {LABELS[method]: figure_of(method, key, form) for method in methods}

    training, switching = (
        {name: gpu[name] for name in gpu if name in kind} for kind in (TRAINING, SWITCHING)
    )
    gpu = {name: methods for name, methods in gpu.items() if name not in training | switching}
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
        "lossy": lossy_table(gpu | read_results("lossy-*.json")),
        "distance": table(gpu, across("distance", "{:.2e}", COLOURS)),
        "training": beside_eager(training, "diffusers"),
        "switching": beside_eager(switching, "PEFT"),
        "cpu": table(cpu, on_cpu | {"Distance": figure_of("surestep", "distance", "{:.1e}")}),
    }


def main() -> None:
    gpu = read_results("h100-*.json")
    draw_chart(gpu)
    page = ROOT / "docs" / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    for name, content in tables(gpu, read_results("cpu-*.json")).items():
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{content}\n", text)
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
