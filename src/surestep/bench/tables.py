"""Benchmark results as text."""

from typing import Any

_COLUMNS = {
    "ms": ("ms", "{:.1f}"),
    "ratio": ("surestep is", "{:.2f}×"),
    "first_call_s": ("first call, s", "{:.1f}"),
    "peak_mib": ("peak MiB", "{:.0f}"),
    "allocated_mib": ("allocated MiB", "{:.0f}"),
    "distance": ("distance", "{:.2e}"),
}


def describe_workload(name: str, methods: dict[str, Any]) -> str:
    ours = methods["surestep"]
    rows = [[name, *(title for title, _ in _COLUMNS.values())]]
    for method, metrics in methods.items():
        if method != "surestep" and "ms" in metrics and "ms" in ours:
            metrics = metrics | {"ratio": metrics["ms"] / ours["ms"]}
        cells = (form.format(metrics[key]) if key in metrics else "-" for key, (_, form) in _COLUMNS.items())
        rows.append([f"  {method}", *cells])
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in zip(*columns, strict=True)
    ]
    if "warm_first_call_s" in ours:
        lines.append(f"  surestep's first call from a warm cache: {ours['warm_first_call_s']:.1f} s")
    if "new_size_s" in ours:
        lines.append(
            f"  a new size: {ours['new_size_s']:.2f} s extra, {ours['new_size_kernels']} kernels compiled"
        )
    if "checksum" in ours and "checksum" in methods.get("resident", ()):
        is_same = ours["checksum"] == methods["resident"]["checksum"]
        lines.append(f"  the output {'equals' if is_same else 'DIFFERS from'} the resident model's")
    if "copy_gib_per_s" in ours:
        lines.append(f"  copies to the GPU run at {ours['copy_gib_per_s']:.1f} GiB/s")
    lines += [f"  {ms:9.3f} ms  {count:5}×  {kernel}" for kernel, count, ms in ours.get("profile", ())]
    lines += [
        f"  {method} failed: {metrics['error']}" for method, metrics in methods.items() if "error" in metrics
    ]
    return "\n".join(lines)


def describe_own_pipeline(results: dict[str, Any]) -> str:
    """In Markdown, to paste into an issue."""
    [(name, methods)] = results["workloads"].items()
    measured = {method: metrics for method, metrics in methods.items() if "error" not in metrics}
    lines = [f"`{name}` on {describe_machine(results)}."]
    if measured:
        first = next(iter(measured.values()))
        width, height, frames, count = first["size"]
        made = f"{count} × {f'{frames} frames of ' * (frames > 1)}{width}×{height}"
        lines.append(f"{first['pipeline']}, {made}, {first['steps'] or 'its own'} steps.")
        if not first["is_resident"]:
            lines.append(
                'The weights do not fit, so diffusers offloads models and surestep has `vram="auto"`.'
            )
        lines += [
            "",
            f"| Method | s | Speed | First run, s | Peak GiB | PSNR against {next(iter(measured))}, dB |",
        ]
        lines.append("|---|--:|--:|--:|--:|--:|")
    for method, own in measured.items():
        times = f"{own['ms'] / 1000:.2f}", f"{first['ms'] / own['ms']:.2f}×", f"{own['first_call_s']:.1f}"
        peak = f"{own['peak_mib'] / 1024:.1f}" if "peak_mib" in own else ""
        psnr = f"{own['psnr']:.1f}" if "psnr" in own else ""
        lines.append(f"| {' | '.join((method, *times, peak, psnr))} |")
    lines += [f"\n{method} failed: {own['error']}" for method, own in methods.items() if "error" in own]
    return "\n".join(lines)


def describe_machine(results: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in results["machine"].items())
