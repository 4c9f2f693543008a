"""The page in a real browser: `make test-page`. pytest collects this file only when it is named."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from servers import Gated, encoded, pixels, save_model, serving, wait_for

from surestep.server.access import Access

SCREENSHOTS = Path(__file__).parents[2] / "build" / "screenshots"
DEFAULTS = {"steps": 4, "size": (64, 48)}
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "install Chromium, or name it in the variable CHROMIUM"
    with sync_playwright() as playwright:
        # So that the browser itself contacts nobody.
        flags = [
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--no-proxy-server",
            "--disable-quic",
        ]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    page, urls, faults = browser.new_page(viewport={"width": 1100, "height": 680}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert urls and all(url.startswith(("http://127.0.0.1:", "blob:", "data:")) for url in urls)
    assert faults == []


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return Gated(folder / "sd", loras=save_model("sd", folder))


def press(page, name):
    page.get_by_role("button", name=name).click()


def test_settings_give_the_apis_image_with_progress_on_the_way(page, model, tmp_path):
    with serving(model, tmp_path, DEFAULTS) as server:
        page.goto(server.url)
        for label, text in {
            "Prompt": "a lighthouse at dusk",
            "Seed": "5",
            "Guidance": "3",
            "Images": "2",
        }.items():
            page.get_by_label(label, exact=True).fill(text)
        page.get_by_label("LoRA").select_option("ink")
        with model.holding():
            press(page, "Generate")
            expect(page.get_by_role("status")).to_have_text("Generating: 25%")
            page.screenshot(path=SCREENSHOTS / "progress.png")
        expect(page.get_by_role("status")).to_have_text("64x48, seed 5")
        expect(page.get_by_role("img")).to_have_count(2)
        expect(first := page.get_by_role("img").first).to_have_js_property("naturalWidth", 64)
        expected = server.image(prompt="a lighthouse at dusk", seed=5, guidance_scale=3, n=2, lora="ink")
        assert np.array_equal(pixels(first.get_attribute("src").split(",")[1]), pixels(expected))
        page.screenshot(path=SCREENSHOTS / "images.png")

        upload = {
            "name": "red.png",
            "mimeType": "image/png",
            "buffer": encoded(Image.new("RGB", (24, 16), "red")),
        }
        page.get_by_label("Image to start from").set_input_files(upload)
        press(page, "Generate")
        expect(page.get_by_role("status")).to_have_text("24x16, seed 5")
        page.set_viewport_size({"width": 360, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_cancel_stops_the_work(page, model, tmp_path):
    with serving(model, tmp_path, DEFAULTS) as server:
        page.goto(server.url)
        page.get_by_label("Prompt", exact=True).fill("a cat")
        with model.holding():
            press(page, "Generate")
            assert model.is_held.wait(60)
            press(page, "Cancel")
            expect(page.get_by_role("status")).to_have_text("Cancelled.")
            wait_for(lambda: server.service.queue.admitted == 0)
        wait_for(lambda: server.metric('surestep_generations_total{outcome="cancelled"}'))


def test_the_key_is_asked_for_and_text_stays_text(page, model, tmp_path):
    with serving(model, tmp_path, DEFAULTS, access=Access("sesame"), name=MARKUP) as server:
        page.goto(server.url)
        for key, text in (("wrong", "missing or wrong"), ("sesame", MARKUP)):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("body")).to_contain_text(text)
        page.get_by_label("Size").fill(MARKUP)
        press(page, "Generate")
        expect(page.get_by_role("alert")).to_contain_text(f"not '{MARKUP}'")
        expect(page.locator("img")).to_have_count(0)


def test_a_video_plays(page, tmp_path):
    save_model("wan", tmp_path)
    with serving(Gated(tmp_path / "wan"), tmp_path, DEFAULTS | {"frames": 5}) as server:
        page.emulate_media(color_scheme="dark")
        page.goto(server.url)
        page.get_by_label("Prompt", exact=True).fill("waves")
        page.get_by_label("Frames").fill("9")
        press(page, "Generate")
        expect(video := page.locator("video")).to_have_js_property("videoWidth", 64)
        assert video.evaluate("video => video.duration") == pytest.approx(9 / 16, abs=0.01)
        page.screenshot(path=SCREENSHOTS / "video.png")
