from typing import Any


def rewrite_self_attention(model: Any) -> Any:
    """Has no effect: surestep always takes q, k and v as one product."""
    return model
