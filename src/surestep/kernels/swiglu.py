"""SwiGLU's gate, on rows that may be slices of a wider matrix."""

import triton.language as tl
from torch import Tensor

from surestep.kernels.launch import Kernel, await_inputs, ceil_div

_ROWS, _COLUMNS = 8, 256


@Kernel
def swiglu_kernel(
    gate: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: int,
    gate_stride: int,
    value_stride: int,
    out_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    column_blocks = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // column_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < columns)
    opening = tl.load(gate + row * gate_stride + column, live).to(tl.float32)
    result = opening * tl.sigmoid(opening) * tl.load(value + row * value_stride + column, live)
    tl.store(out + row * out_stride + column, result, live)


def swiglu(gate: Tensor, value: Tensor, out: Tensor) -> None:
    """All three are [rows, columns], with adjacent columns."""
    rows, columns = out.shape
    programs = ceil_div(rows, _ROWS) * ceil_div(columns, _COLUMNS)
    strides = gate.stride(0), value.stride(0), out.stride(0)
    swiglu_kernel(out.device, programs, (gate, value, out), (rows,), (columns, *strides, _ROWS, _COLUMNS))
