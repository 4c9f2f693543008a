"""What a user asked of one model. Pickles store these fields by name, so a new one needs a default."""

from dataclasses import dataclass
from typing import Any, Literal

Quantize = Literal["fp8", "int8", "auto"]
Attention = Literal["exact", "8bit"]


@dataclass(frozen=True)
class Options:
    # Names of modules within the model.
    ignored: tuple[str, ...] = ()
    graphs: bool | Literal["auto"] = "auto"
    strict: bool = False
    # Classes of attention processor that the user declares safe to capture.
    capturable: tuple[type, ...] = ()
    step_cache: int | None = None
    quantize: Quantize | None = None
    # From a profile: the steps that run in full, and how many the pipeline and this model took when tuned.
    full_steps: tuple[int, ...] | None = None
    tuned_steps: tuple[int | None, int] = (None, 0)
    attention: Attention = "exact"

    @classmethod
    def from_pickle(cls, fp8: bool = False, **fields: Any) -> "Options":
        """Format 4 has `fp8` in place of `quantize`."""
        return cls(quantize="fp8", **fields) if fp8 else cls(**fields)
