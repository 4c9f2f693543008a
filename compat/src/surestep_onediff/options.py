"""OneDiff's option objects, and the little of them that means something to surestep."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass
class OneflowCompileOptions:
    use_graph: bool = True
    graph_file: str | os.PathLike[str] | None = None
    # The rest have no effect.
    dynamic: bool = True
    debug_level: int = -1
    max_cached_graph_size: int = 9
    graph_file_device: Any = None
    run_graph_by_vm: bool | None = None
    graph_delay_variable_op_execution: bool | None = None
    conv_allow_half_precision_accumulation: bool | None = None
    matmul_allow_half_precision_accumulation: bool | None = None
    attention_allow_half_precision_accumulation: bool | None = None
    attention_allow_half_precision_score_accumulation_max_m: int | None = None
    attention_allow_quantization: bool | None = None
    mlir_cse: bool | None = None
    mlir_enable_inference_optimization: bool | None = None
    mlir_enable_round_trip: bool | None = None
    mlir_fuse_forward_ops: bool | None = None
    mlir_fuse_kernel_launch: bool | None = None
    mlir_fuse_ops_with_backward_impl: bool | None = None
    mlir_group_matmul: bool | None = None
    mlir_prefer_nhwc: bool | None = None
    kernel_enable_conv2d_tuning_warmup: bool | None = None
    kernel_enable_cuda_graph: bool | None = None
    kernel_enable_fused_conv_bias: bool | None = None
    kernel_enable_fused_linear: bool | None = None
    kernel_conv_enable_cutlass_impl: bool | None = None
    kernel_conv_cutlass_impl_enable_tuning_warmup: bool | None = None
    kernel_gemm_enable_cutlass_impl: bool | None = None
    kernel_gemm_cutlass_impl_enable_tuning_warmup: bool | None = None
    kernel_glu_enable_dual_gemm_impl: bool | None = None
    kernel_glu_enable_y_gemm_impl: bool | None = None
    kernel_glu_quant_enable_dual_gemm_impl: bool | None = None


@dataclass
class CompileOptions:
    """OneDiff 1.0's."""

    dynamic: bool = True
    oneflow: OneflowCompileOptions = field(default_factory=OneflowCompileOptions)
    nexfort: dict[str, Any] = field(default_factory=dict)


# Process-wide settings of OneDiff up to 1.0, and of its README. Scripts assign to them.
compiler_config, compile_options = OneflowCompileOptions(), CompileOptions()


class Choices(NamedTuple):
    graphs: Literal["auto", False]
    graph_file: Any
    is_disabled: bool


def read_options(backend: str, options: Any) -> Choices:
    """`options` is one of the objects above, a dict, or a dict as JSON."""
    if backend not in ("oneflow", "nexfort"):
        raise ValueError(f"the backend must be oneflow, nexfort or a function, not {backend!r}")
    if isinstance(options, CompileOptions):
        options = getattr(options, backend)
    if isinstance(options, str):
        try:
            options = json.loads(options)
        except ValueError as error:
            raise ValueError(f"the options {options!r} are not JSON: {error}") from error
    values = options if isinstance(options, Mapping) else getattr(options, "__dict__", {})
    graphs: Literal["auto", False] = "auto" if values.get("use_graph", True) else False
    return Choices(graphs, values.get("graph_file"), bool(values.get("disable")))
