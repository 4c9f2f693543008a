"""SiLU without a division, which is far cheaper but rounds a little more."""

import triton
import triton.language as tl


@triton.jit
def silu_of(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return x * (root * root)
