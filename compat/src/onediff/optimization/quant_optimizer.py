import warnings
from typing import Any

from surestep_onediff.missing import needs_paid_edition


def quantize_model(*args: Any, **kwargs: Any) -> Any:
    """Warns and returns the model unchanged, as OneDiff's free edition does."""
    if not args and "model" not in kwargs:
        raise TypeError("quantize_model needs the model as its first argument")
    warnings.warn(f"surestep: the model stays as it is. {needs_paid_edition('quantize_model')}", stacklevel=2)
    return args[0] if args else kwargs["model"]
