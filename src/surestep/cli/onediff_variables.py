"""What OneDiff's environment variables do here."""

import re
from collections.abc import Mapping

# The first match counts.
_EFFECTS = {
    r"ONEDIFF_DEBUG": "if true, surestep-onediff logs each model's report after its first call",
    r"ONEFLOW_.*ACCUMULATION.*": "no effect: surestep always accumulates in fp32",
    r"ONEFLOW_MLIR_ENABLE_INFERENCE_OPTIMIZATION": "no effect: weights may always be changed",
    r"ONEFLOW_KERNEL_ENABLE_CUDA_GRAPH": "no effect: CUDA graphs are used where they are faster",
    r"NEXFORT_.*CACHE": "no effect: kernels are always cached, in TRITON_CACHE_DIR",
    r"(ONEFLOW|NEXFORT)_.*QUANT.*": "no effect: nothing is quantized",
    r"(ONEFLOW|ONEDIFF|NEXFORT)_.*": "no effect: it configures a compiler that surestep does not have",
}


def explain_variables(environment: Mapping[str, str]) -> list[str]:
    """Without their values, since people paste this output and some are licence keys."""
    return [
        f"{name}: {effect}"
        for name in sorted(environment)
        if (effect := next((text for pattern, text in _EFFECTS.items() if re.fullmatch(pattern, name)), None))
    ]
