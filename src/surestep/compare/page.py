"""The trials as a table, and as one HTML page that needs no other file and runs no script."""

import math
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from statistics import median

from surestep.compare.scores import DIFFERENCE_GAIN, Score, psnr_of, ssim_of
from surestep.compare.trials import Media, Sample, Trial

_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem; }
h1, h2 { overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin-top: 2rem; white-space: pre-wrap; }
p { max-width: 50rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #8886; padding: .3rem .8rem; text-align: right; }
th:first-child, td:first-child { text-align: left; }
.samples { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(12rem, 32rem); }
.samples { gap: .5rem; overflow-x: auto; }
figure { margin: 0; display: grid; grid-row: span 3; grid-template-rows: subgrid; }
img, video { width: 100%; }
pre { overflow-x: auto; }
"""
_METHOD = f"""Times are medians of whole generations, after a first run that also compiles. PSNR and SSIM
compare 8-bit images with diffusers' own from the same seed: they show how much an image changed, not
whether it got worse. "Worst" is the lowest PSNR of a single image or clip. VRAM is the peak that PyTorch
reserved, and is not measured on a CPU. Beneath each result is its difference from diffusers',
{DIFFERENCE_GAIN} times as bright. Clips are compressed for this page after they are scored. A row such as
"only 7 steps" is the exact path with as many steps as a cache runs in full. Random weights prove nothing
about quality."""


def summary(trials: Sequence[Trial]) -> list[list[str]]:
    rows = [["setting", "PSNR, dB", "worst, dB", "SSIM", "time, s", "speed", "first run, s", "VRAM, MiB"]]
    times = [median(sample.seconds for sample in trial.samples) for trial in trials]
    for trial, seconds in zip(trials, times, strict=True):
        quality = ["-"] * 3
        if scores := [each for sample in trial.samples for each in sample.scores]:
            worst = max(scores, key=lambda each: each.squared_error)
            quality = [_decibels(scores), _decibels([worst]), f"{ssim_of(scores):.4f}"]
        speed = [f"{seconds:.2f}", f"{times[0] / seconds:.2f}×", f"{trial.first_seconds:.1f}"]
        vram = "-" if trial.peak_bytes is None else f"{trial.peak_bytes / 2**20:.0f}"
        cells = [*quality, *speed, vram]
        rows.append([trial.setting, *(["no effect", *"-" * (len(cells) - 1)] if trial.is_idle else cells)])
    return rows


def as_text(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows)


def as_html(title: str, description: str, headings: Sequence[str], trials: Sequence[Trial]) -> str:
    """`headings` name the requests."""
    head, *rows = summary(trials)
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"{_text('title', title)}<style>{_STYLE}</style></head><body>",
        _text("h1", title) + _text("p", description),
        f"<table>{_row('th', head)}{''.join(_row('td', row) for row in rows)}</table>",
        _text("p", _METHOD),
    ]
    for index, heading in enumerate(headings):
        figures = "".join(
            _figure(trial.setting, trial.samples[index]) for trial in trials if not trial.is_idle
        )
        lines.append(f'{_text("h2", heading)}<div class="samples">{figures}</div>')
    lines.append(_text("h2", "What ran fast"))
    for trial in trials[1:]:
        lines.append(f"<details>{_text('summary', trial.setting)}{_text('pre', trial.report)}</details>")
    return "\n".join([*lines, "</body></html>\n"])


def _figure(setting: str, sample: Sample) -> str:
    caption, media = f"{sample.seconds:.2f} s", _media(sample.media, setting)
    if sample.difference is not None:
        caption += f", PSNR {_decibels(sample.scores)}, SSIM {ssim_of(sample.scores):.4f}"
        media += _media(sample.difference, f"difference of {setting}")
    return f"<figure><figcaption>{_text('b', setting)}<br>{caption}</figcaption>{media}</figure>"


def _media(media: Media, label: str) -> str:
    source = f"data:{media.mime_type};base64,{b64encode(media.content).decode()}"
    if media.mime_type.startswith("video"):
        return f'<video aria-label="{escape(label)}" src="{source}" autoplay loop muted controls></video>'
    return f'<img alt="{escape(label)}" src="{source}">'


def _decibels(scores: Sequence[Score]) -> str:
    return f"{psnr:.1f}" if math.isfinite(psnr := psnr_of(scores)) else "identical"


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(_text(tag, cell) for cell in cells)}</tr>"


def _text(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"
