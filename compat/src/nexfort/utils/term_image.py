"""A preview of an image in the terminal."""

from PIL import Image
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

__all__ = ["print_image"]

_SHADES = " .:-=+*#%@"  # From dark to light.


def print_image(image: Image.Image, max_width: int | None = None) -> None:
    """Shrinks the image to fit `max_width` columns and the terminal. Output without color gets ASCII."""
    if not isinstance(image, Image.Image):
        raise TypeError(f'print_image takes a PIL image, not {type(image).__name__}: use output_type="pil"')
    if max_width is not None and max_width < 1:
        raise ValueError(f"max_width must be at least 1, not {max_width}")
    console = Console()
    columns = min(image.width, console.width, max_width or console.width)
    # A character is about twice as tall as it is wide.
    rows = max(1, round(image.height * columns / image.width / 2))
    has_color = console.color_system is not None and not console.no_color and not console.options.ascii_only
    render = _half_blocks if has_color else _shades
    for line in render(image.convert("RGB"), columns, rows):
        console.print(line, soft_wrap=True)


def _half_blocks(image: Image.Image, columns: int, rows: int) -> list[Text]:
    """Each character shows two pixels: the upper as its color, and the lower as its background."""
    data = image.resize((columns, 2 * rows)).tobytes()
    colors = [Color.from_rgb(*data[start : start + 3]) for start in range(0, len(data), 3)]
    lines = [Text() for _ in range(rows)]
    for row, line in enumerate(lines):
        for upper in range(2 * row * columns, (2 * row + 1) * columns):
            line.append("▀", Style(color=colors[upper], bgcolor=colors[upper + columns]))
    return lines


def _shades(image: Image.Image, columns: int, rows: int) -> list[Text]:
    levels = image.convert("L").resize((columns, rows)).tobytes()
    shades = "".join(_SHADES[level * len(_SHADES) // 256] for level in levels)
    return [Text(shades[start : start + columns]) for start in range(0, len(shades), columns)]
