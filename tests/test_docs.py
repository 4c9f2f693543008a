"""The docs' generated figures match the stored results, and their links lead somewhere."""

import importlib.util
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
PAGES = [ROOT / "README.md", CONTRIBUTING, *sorted((ROOT / "docs").rglob("*.md"))]
STALE = "is out of date: run python scripts/publish_results.py"


def load_script(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "scripts" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def publish():
    return load_script("publish_results")


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them. It numbers a heading that is repeated."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*counts, *(f"{slug}-{number}" for slug, count in counts.items() for number in range(1, count))}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if re.match(r"[a-z]+:", link):
            continue
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def test_the_generated_text_is_up_to_date(publish):
    for page, text in publish.pages(publish.read_results(publish.GPU_RESULTS)).items():
        assert page.read_text("utf-8") == text, f"{page.name} {STALE}"


def test_the_table_of_models_is_the_registrys():
    script = load_script("list_models")
    text = script.PAGE.read_text("utf-8")
    assert text == script.page_text() and "`FluxTransformer2DModel`" in text, (
        "run python scripts/list_models.py"
    )


def test_the_chart_is_up_to_date(publish):
    """By its bars' labels, since the rest of the file changes with matplotlib's release."""
    results = publish.read_results(publish.GPU_RESULTS)
    labels = [f"{bar:.2f}" for method in publish.COLOURS for bar in publish.bar_heights(results, method)]
    drawn = re.findall(r">(\d+\.\d\d)</text>", publish.CHART.read_text("utf-8"))
    assert drawn[-len(labels) :] == labels, f"{publish.CHART.name} {STALE}"


def test_a_page_that_lost_its_markers_is_refused(publish, tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- time -->\n")
    with pytest.raises(ValueError, match="<!-- /time -->"):
        publish.fill(page, {"time": "figures"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_missing_files_and_anchors_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `torch.compile` path\n```sh\n# comment\n```\n`f[0](x)` [web](https://example.com)\n"
        "[`good`](page.md#the-torchcompile-path) [bad](#comment) ![bad](gone.svg)\n"
    )
    assert broken_links(page) == ["#comment", "gone.svg"]
