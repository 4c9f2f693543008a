"""Write the table of supported models in docs/models.md from the registry.

python scripts/list_models.py
"""

import pkgutil
import re
from pathlib import Path

from surestep.models import registry

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"
HEADER = [
    "Class",
    "Role",
    "How it runs",
    "CUDA graph",
    "Quantized",
    "Step cache",
    "`--parallel` shards",
    "Oldest diffusers",
]
ROLES = {"denoiser": "denoiser", "controlnet": "ControlNet", "vae": "VAE", "text_encoder": "text encoder"}
EXECUTORS = {"rewritten": "rewritten", "compiled": "`torch.compile`", "graph_only": "unchanged"}
STEP_CACHES = {"deep_cache": "DeepCache", "taylorseer": "TaylorSeer", None: "no"}
SHARDS = {"batch": "the batch", "sequence": "the tokens", None: "nothing"}


def row_of(entry: registry.Entry) -> list[str]:
    spec = registry.spec_of_class(pkgutil.resolve_name(f"{entry.package}:{entry.class_name}"))
    graph = "no" if spec.graph_limit is None else "automatic" if spec.graph_limit else "with `graphs=True`"
    # Without a prompt a UNet has no transformer blocks, which are what is quantized.
    quantizes = spec.inputs.prompt and any(rewrite.quantizes for rewrite in spec.rewrites.values())
    cells = (
        graph,
        "if large" if spec.role == "text_encoder" else "yes" if quantizes else "no",
        STEP_CACHES[spec.step_cache],
        SHARDS[spec.parallel],
    )
    return [f"`{spec.cls.__name__}`", ROLES[spec.role], EXECUTORS[spec.executor], *cells, entry.oldest]


def page_text() -> str:
    rows = [HEADER, ["---"] * len(HEADER), *map(row_of, registry.ENTRIES)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(
        r"(?<=<!-- models -->\n).*(?=<!-- /models -->)", table, PAGE.read_text("utf-8"), flags=re.DOTALL
    )


if __name__ == "__main__":
    PAGE.write_text(page_text(), "utf-8")
