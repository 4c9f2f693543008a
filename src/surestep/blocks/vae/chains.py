"""Send a clip through a run of blocks in bands of rows, so that nothing between the blocks is ever whole.

This is for blocks that normalize each pixel alone, whose output rows depend only on a few rows around them.
Tensors have diffusers' axes: [clips, channels, frames, height, width].
"""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.blocks.call import Call, NotUnderstoodError

_ROWS = 3


class Link(NamedTuple):
    work: Callable[..., Tensor]
    # The most numbers that it makes of one input pixel.
    channels: int
    # How many rows above and below its own an output row depends on, in whole patches if it shrinks.
    reach: int
    # How many times the input's height the output's is.
    growth: Fraction | int = 1


def checked(call: Call, block: nn.Module, *args: Any, **kwargs: Any) -> Callable[..., Tensor]:
    """A link's work. Only a block that takes its rewrite is known to reach no further than we think."""

    def work(x: Tensor, **more: Any) -> Tensor:
        out = block(x, *args, **kwargs, **more)
        if call.fallbacks and any(layer in call.fallbacks for layer in block.modules()):
            raise NotUnderstoodError(f"cannot work in bands, since a {type(block).__name__} fell back")
        return out

    return work


def stream(links: Sequence[Link], x: Tensor, elements: int) -> Tensor:
    """Each band goes as far down the chain as it can. Each link keeps the rows that its next band needs."""
    windows, outputs = [_Window(link) for link in links], []
    pending = [(0, x, True)]
    while pending:
        index, band, is_last = pending.pop()
        if index == len(links):
            outputs.append(band.clone())
            continue
        link, (clips, channels, frames, height, width) = links[index], band.shape
        step = max(2 * link.reach, elements // (clips * frames * width * max(channels, link.channels)))
        if height > step:
            first = math.ceil(height / math.ceil(height / step))
            pending += [(index, _rows(band, first, None), is_last), (index, _rows(band, 0, first), False)]
            continue
        window = windows[index]
        window.add(band)
        del band
        if is_last or window.fresh_rows() >= min(step // 2, 8 * link.reach):
            pending.append((index + 1, window.advance(is_last), is_last))
    return torch.cat(outputs, _ROWS)


class _Window:
    """The rows that have reached a link, and that it has yet to work on or to look back at."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._held: Any = None
        self._done = 0

    def add(self, band: Tensor) -> None:
        self._held = band if self._held is None else torch.cat([self._held, band], _ROWS)

    def fresh_rows(self) -> int:
        """How many it can work on now."""
        height = self._held.shape[_ROWS]
        return height - height % self._link.growth.denominator - self._link.reach - self._done

    def advance(self, is_last: bool) -> Tensor:
        work, _, reach, growth = self._link
        band, top, bottom = self._held, self._done, self._done + self.fresh_rows()
        if is_last:
            self._held = None
            return _rows(work(band), int(top * growth), None)
        self._done = min(reach, bottom)
        self._held = _rows(band, bottom - self._done, None).clone()
        return _rows(work(_rows(band, 0, bottom + reach)), int(top * growth), int(bottom * growth))


def through_chunks(
    links: Sequence[Link], chunks: Sequence[Tensor], elements: int, new_caches: Callable[[], Sequence[Any]]
) -> Iterator[tuple[int, slice, Tensor]]:
    """For links that cache frames. Each band goes through all chunks in turn, so only its caches are held.

    It starts with all the rows that its output depends on. `new_caches` gives the links' second argument for
    each chunk. Yields each chunk's index with some rows of its output, from the top down.
    """
    clips, _, _, height, width = chunks[0].shape
    growth, largest = Fraction(1), Fraction(0)
    for link in links:
        largest, growth = max(largest, link.channels * growth**2), growth * link.growth
    # A cache has two frames.
    count = math.ceil(clips * min(2, len(chunks)) * height * width * largest / max(1, elements))
    step = max(math.ceil(growth), math.ceil(int(height * growth) / count))
    for top in range(0, int(height * growth), step):
        rows = slice(top, min(top + step, int(height * growth)))
        needs = _needed_rows(links, rows)
        for index, cache in enumerate(new_caches()):
            yield index, rows, _through_links(links, needs, rows, chunks[index], cache)


def _needed_rows(links: Sequence[Link], rows: slice) -> list[slice]:
    """Of each link's input, for these rows of the last one's output."""
    needs: list[slice] = []
    for _, _, reach, growth in reversed(links):
        rows = slice(max(0, rows.start // growth - reach), math.ceil(Fraction(rows.stop) / growth) + reach)
        needs.insert(0, rows)
    return needs


def _through_links(links: Sequence[Link], needs: list[slice], rows: slice, x: Tensor, cache: Any) -> Tensor:
    first = 0
    for index, (link, need) in enumerate(zip(links, needs, strict=True)):
        # Cutting takes a copy, so a few spare rows stay on where they cannot shift a patch.
        if not index or link.growth != 1 or 8 * (need.stop - need.start) < 7 * x.shape[_ROWS]:
            x, first = _rows(x, need.start - first, need.stop - first), need.start
        x, first = link.work(x, cache), int(first * link.growth)
    return _rows(x, rows.start - first, rows.stop - first)


def _rows(x: Tensor, start: int, stop: int | None) -> Tensor:
    return x[:, :, :, start:stop]
