"""Raise `KeyboardInterrupt` at each step of an action in turn."""

import ast
import signal
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import surestep

SOURCE = Path(surestep.__file__).parent


def interrupt_at_each_step(prepare, action, check, files=("",)):
    """For each step: `state = prepare()`, an interrupted `action(state)`, then `check(state)`.

    A step is the first, second or last run of a line in `files`, which are prefixes of paths within the
    package. Returns how many there were.
    """
    prefixes = tuple(str(SOURCE / file) for file in files)
    totals = _run(action, prepare(), prefixes, None)
    steps = [(line, run) for line, total in totals.items() for run in sorted({1, min(2, total), total})]
    interrupted = 0
    for step in steps:
        state, handler = prepare(), signal.getsignal(signal.SIGINT)
        try:
            _run(action, state, prefixes, step)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            signal.signal(signal.SIGINT, handler)
        try:
            check(state)
        except Exception as error:
            raise AssertionError(f"after an interrupt at {step}") from error
    # Python swallows an exception in a generator that is being closed, and caches skip some lines.
    assert interrupted > 0.8 * len(steps)
    return interrupted


def _run(action, state, prefixes, step):
    runs = Counter()

    def on_line(frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line[1] not in _with_headers(line[0]):
            runs[line] += 1
            if (line, runs[line]) == step:
                raise KeyboardInterrupt
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(prefixes) else None)
    try:
        action(state)
    finally:
        sys.settrace(previous)
    return runs


@cache
def _with_headers(file):
    """A tracer that raises there skips `__exit__`, which no code can guard against."""
    blocks = (node for node in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(node, ast.With))
    return {line for node in blocks for line in range(node.lineno, node.body[0].lineno)}
