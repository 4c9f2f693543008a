"""SiLU, for the kernels that end with it."""

import triton
import triton.language as tl


@triton.jit
def silu_of(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # Far cheaper than a division.
    return x * (root * root)
