from typing import Any


def rewrite_self_attention(model: Any) -> Any:
    """Has no effect: surestep always fuses the q, k and v projections."""
    return model
