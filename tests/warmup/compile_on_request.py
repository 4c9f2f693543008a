"""For each cache folder named on stdin, run kernels/compile_ahead.py in a fork, to import torch once."""

import os
import sys
from pathlib import Path

import triton

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
import compile_ahead

warmup, attention_variants = triton.JITFunction.warmup, []


def warmup_with_one_attention(kernel, *args, **kwargs):
    """Attention is the slowest to compile, and other kernels have several variants too."""
    if kernel.fn.__name__ != "attention_kernel":
        return warmup(kernel, *args, **kwargs)
    if not attention_variants:
        attention_variants.append(warmup(kernel, *args, **kwargs))
    return attention_variants[0]


triton.JITFunction.warmup = warmup_with_one_attention
for line in sys.stdin:
    if (child := os.fork()) == 0:
        os.environ["TRITON_CACHE_DIR"] = line.rstrip("\n")
        compile_ahead.main(86)
        sys.stdout.flush()
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(1)
