"""A limit on how deeply YAML and JSON may nest. Their parsers recurse, and would overflow the stack."""

import json
from typing import Any

import yaml

MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def parse_json(text: bytes) -> Any:
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_depth(parsed)
    return parsed


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (one.values() if isinstance(one, dict) else one for one in level if _nests(one))
        level = [inner for container in containers for inner in container]
    if any(map(_nests, level)):
        raise ValueError(TOO_DEEP)


def check_yaml(text: bytes | str, depth: int = 0) -> None:
    """From the parser's events, before anything is built. `depth` is that of the text's own place."""
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)
