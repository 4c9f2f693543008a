"""Which of diffusers' attention back ends a layer uses."""

from typing import Any

from surestep.blocks.dit.attention import active_backend


def is_native(attn: Any) -> bool:
    """Whether it is PyTorch's, within one process. Only then may a rewrite choose the kernel."""
    processor = attn.processor
    return (
        processor._parallel_config is None and (processor._attention_backend or active_backend()) == "native"
    )
