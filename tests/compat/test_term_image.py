import re

import pytest
from PIL import Image

from nexfort.utils.term_image import print_image


@pytest.fixture(autouse=True)
def no_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "40")


def test_a_terminal_gets_two_pixels_in_each_character(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    print_image(Image.frombytes("RGB", (2, 4), bytes(range(24))), max_width=80)
    cells = [
        re.findall(r"38;2;(\d+);.*?48;2;(\d+);.*?▀", line) for line in capsys.readouterr().out.splitlines()
    ]
    assert cells == [[("0", "6"), ("3", "9")], [("12", "18"), ("15", "21")]]


@pytest.mark.parametrize(("max_width", "columns"), [(8, 8), (80, 40), (None, 40)])
def test_a_log_gets_ascii_that_fits(max_width, columns, capsys):
    print_image(Image.linear_gradient("L"), max_width=max_width)
    lines = capsys.readouterr().out.splitlines()
    assert [len(line) for line in lines] == [columns] * (columns // 2)
    assert set(lines[0]) <= set(" .") and set(lines[-1]) <= set("%@")


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not list"):
        print_image([])
    with pytest.raises(ValueError, match="not 0"):
        print_image(Image.new("RGB", (2, 2)), max_width=0)
