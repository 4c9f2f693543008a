"""Name a job's file by all that decides its result: an edited line runs again, and a moved one does not."""

import hashlib
import json
import re
from functools import partial
from os.path import exists
from pathlib import Path
from typing import Any

from surestep.generation.request import Request
from surestep.generation.setup import Setup

_MAX_SLUG_LENGTH = 40


class Namer:
    def __init__(self, setup: Setup) -> None:
        self._digests: dict[Path, str] = {}
        self._shared = {name: getattr(setup, name) for name in ("dtype", "quantize", "attention")} | {
            "profile": self._identify(setup.profile),
            "controlnet": self._identify(setup.controlnet),
            "config": self._identify(setup.config),
        }

    def stem_for(self, request: Request) -> str:
        settings = vars(request) | self._shared
        settings["model"] = _resolve(request.model)
        for field in ("image", "mask", "control_image"):
            settings[field] = self._identify(settings[field])
        settings["more_images"] = list(map(self._identify, request.more_images or ())) or None
        settings["loras"] = [(self._identify(name), scale) for name, scale in request.loras or ()] or None
        text = json.dumps({name: it for name, it in settings.items() if it is not None}, sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        subject = request.prompt or (request.image.stem if isinstance(request.image, Path) else "")
        slug = "-".join(re.findall(r"\w+", subject.lower()))[:_MAX_SLUG_LENGTH].rstrip("-")
        return f"{slug}-{digest}" if slug else digest

    def _identify(self, source: Any) -> str | None:
        """A file by its content, which is read only once."""
        if source is None:
            return None
        if not (exists(source) and (path := Path(source)).is_file()):
            return _resolve(source)
        if path not in self._digests:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                for block in iter(partial(file.read, 2**20), b""):
                    digest.update(block)
            self._digests[path] = digest.hexdigest()
        return self._digests[path]


def _resolve(source: str | Path) -> str:
    return str(Path(source).resolve() if exists(source) else source)
