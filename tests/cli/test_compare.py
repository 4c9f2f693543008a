import base64
import io
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tiny_loras
import tiny_pipelines
import torch
from PIL import Image
from safetensors.torch import save_file

import surestep
from surestep.compare import scores
from surestep.generation import checkpoints
from surestep.runtime.profile import as_profile

HOSTILE = '<script>alert("x")</script> & <img src=x> 猫'


class Page(HTMLParser):
    def __init__(self, path="surestep-compare.html"):
        super().__init__()
        self.tags, self.texts, self.media = [], {}, {}
        self.feed(Path(path).read_text(encoding="utf-8"))
        cells, width = self.texts["td"], len(self.texts["th"])
        rows = [cells[start : start + width] for start in range(0, len(cells), width)]
        self.table = {row[0]: dict(zip(self.texts["th"], row, strict=True)) for row in rows}

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if "src" in attributes:
            head, _, content = attributes["src"].partition(",")
            assert head in ("data:image/png;base64", "data:video/mp4;base64")
            label = attributes.get("alt") or attributes["aria-label"]
            self.media.setdefault(label, []).append(io.BytesIO(base64.b64decode(content)))

    def handle_data(self, text):
        if text.strip():
            self.texts.setdefault(self.tags[-1], []).append(text)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("ddpm", "sd", "svd"):
        getattr(tiny_pipelines, name)().save_pretrained(folder / name)
    Image.radial_gradient("L").resize((32, 32)).save(folder / "start.png")
    return folder


def pixels(file):
    return np.asarray(Image.open(file)).astype(float)


def test_quantizing_is_a_setting(command, models):
    argv = [models / "sd", "--size", "16x16", "--steps", 2, "--prompt", "a cat", "--step-cache", 2]
    assert command("compare", *argv, "--fp8", "--quantize", "int8")[0] == 0
    page = Page()
    assert "fp8=True" in page.table and "stored in FP8" in "".join(page.texts["pre"])
    assert 'quantize="int8"' in page.table and "stored in INT8" in "".join(page.texts["pre"])


def test_an_unknown_format_is_refused(assert_refused):
    assert_refused("compare", "a-model", "--prompt", "a cat", "--quantize", "int4", saying="not 'int4'")


def test_the_page_shows_what_generate_gives_and_scores_that(command, models):
    argv = [models / "sd", "--size", "16x16", "--steps", 4, "--prompt", HOSTILE]
    status, output, _ = command("compare", *argv, "--seed", 1, "--seed", 2, "--step-cache", 3)
    assert status == 0 and output.endswith("Wrote surestep-compare.html\n")
    page = Page()
    assert (
        page.texts["h2"][:2] == [f"{HOSTILE} (seed 1)", f"{HOSTILE} (seed 2)"] and "script" not in page.tags
    )
    assert str(models) not in Path("surestep-compare.html").read_text(encoding="utf-8")
    assert list(page.table) == ["diffusers", "surestep", "step_cache=3", "only 2 steps"]
    plain, cached, shown = (
        np.stack([pixels(file) for file in page.media[label]])
        for label in ("diffusers", "step_cache=3", "difference of step_cache=3")
    )
    assert command("generate", *argv, "--seed", 2, "--step-cache", 3)[0] == 0
    assert np.array_equal(cached[1], pixels("surestep.png")) and not np.array_equal(plain[0], plain[1])
    assert np.array_equal(shown, np.minimum(4 * np.abs(plain - cached), 255)) and shown.any()
    row = page.table["step_cache=3"]
    errors = np.square(plain - cached).mean(axis=(1, 2, 3)) / 255**2
    assert row["PSNR, dB"] == f"{-10 * math.log10(errors.mean()):.1f}" and row["PSNR, dB"] in output
    assert row["worst, dB"] == f"{-10 * math.log10(errors.max()):.1f}"
    assert float(row["SSIM"]) < float(page.table["surestep"]["SSIM"]) and float(row["time, s"]) > 0
    assert ["step cache" in report for report in page.texts["pre"]] == [False, True, False]
    assert command("generate", *argv, "--seed", 2, "--steps", 2)[0] == 0
    assert np.array_equal(pixels(page.media["only 2 steps"][1]), pixels("surestep.png"))


def test_generates_options_are_shared(command, models, simulated_gpu, monkeypatch):
    given, simulated_gpu.size = [], 2**23

    def accelerate(pipe, accelerate=surestep.accelerate, **options):
        given.append(options.get("attention"))
        return accelerate(pipe, **options)

    monkeypatch.setattr(surestep, "accelerate", accelerate)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    save_file(tiny_loras.kohya_layout(tiny_pipelines.sd()), "ink.safetensors")
    argv = [models / "sd", "--prompt", "a", "--image", models / "start.png", "--size", "16x16", "--steps", 2]
    argv += ["--strength", 1, "--guidance", 3, "--scheduler", "euler", "--vram", "auto"]
    lora = ["--lora", "ink.safetensors:2"]
    assert command("tune", *argv, *lora, "--min-psnr", 90)[0] == 0
    trials = ["--step-cache", 1, "--attention", "8bit", "--profile", "surestep-profile.json"]
    assert command("compare", *argv, *lora, *trials)[0] == 0
    page = Page()
    assert {'attention="8bit"', "profile"} < page.table.keys() and "8bit" in given
    assert "ink.safetensors:2" in page.texts["p"][0] and simulated_gpu.uploaded
    for options, is_same in ((lora, True), ([], False)):
        assert command("generate", *argv, *options)[0] == 0
        assert np.array_equal(pixels(page.media["surestep"][0]), pixels("surestep.png")) == is_same


def test_clips_are_shown_as_videos(command, models):
    av = pytest.importorskip("av")
    argv = [
        "--image",
        models / "start.png",
        "--size",
        "32x32",
        "--frames",
        3,
        "--steps",
        2,
        "--step-cache",
        2,
    ]
    assert command("compare", models / "svd", *argv, "--out", "clips.html")[0] == 0
    media = Page("clips.html").media
    assert len(media) == 5
    for [file] in media.values():
        with av.open(file) as video:
            assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(32, 32)] * 3


def test_without_settings_it_tries_the_defaults(command, models):
    assert command("compare", models / "ddpm", "--steps", 1, "--count", 2)[0] == 0
    assert list(Page().table)[2:] == ["step_cache=2", "step_cache=3", "step_cache=5"]


@pytest.mark.filterwarnings("ignore:surestep. quantize")
def test_an_option_that_had_no_effect_gets_no_figures(command, models):
    assert command("compare", models / "ddpm", "--steps", 1, "--count", 2, "--step-cache", 2, "--fp8")[0] == 0
    page = Page()
    for setting in ("step_cache=2", "fp8=True"):
        assert set(page.table[setting].values()) == {setting, "no effect", "-"} and setting not in page.media


def test_tune_writes_a_profile_and_the_page(command, models):
    status, output, _ = command("tune", models / "ddpm", "--steps", 6, "--count", 1, "--min-psnr", 10)
    assert status == 0 and "steps run in full" in output
    profile, page = as_profile("surestep-profile.json"), Page("surestep-profile.html")
    assert list(page.table)[:3] == ["diffusers", "surestep", "profile"] and len(page.table) == 4
    assert float(page.table["profile"]["PSNR, dB"]) == pytest.approx(profile.psnr, abs=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--min-psnr nan", "positive"), ("--min-psnr 30 --out a.html", "name a .json")],
)
def test_tune_refuses_bad_options(options, message, assert_refused):
    assert_refused("tune", "a-model", *options.split(), saying=message)


def test_the_scores_of_flat_images_follow_the_formulas():
    dark, light = ([[Image.new("RGB", (16, 16), (level,) * 3)]] for level in (51, 102))
    found = scores.score(dark, light)
    assert scores.psnr_of(found) == pytest.approx(-20 * math.log10(0.2))
    assert scores.ssim_of(found) == pytest.approx((2 * 0.2 * 0.4 + 1e-4) / (0.2**2 + 0.4**2 + 1e-4))
    assert scores.psnr_of(scores.score(dark, dark)) == math.inf


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("sd", "needs --prompt"),
        ("ddpm --prompt a", "takes no --prompt"),
        ("ddpm --step-cache 0", "at least 1"),
        ("ddpm --seed -1", "--seed must be"),
        ("ddpm --out page.png", "name an .html"),
        ("ddpm --out missing/page.html", "no folder missing"),
    ],
)
def test_a_bad_request_gets_one_line_before_any_loading(argv, message, assert_refused, models, monkeypatch):
    monkeypatch.setattr(checkpoints.Checkpoint, "load", lambda *args: pytest.fail("it was loaded"))
    model, *options = argv.split()
    assert_refused("compare", models / model, *options, saying=message)
