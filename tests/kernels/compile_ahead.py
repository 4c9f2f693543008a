"""Compile the kernels of the real models for absent GPUs: `echo 86 | python compile_ahead.py`.

For each compute capability on stdin, prints each variant's name and shared memory as a line of JSON.
It is a process of its own, since the tests interpret kernels.
"""

import json
import os
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from surestep import ops
from surestep.kernels import launch
from surestep.kernels.launch import Kernel, compile_options
from surestep.ops import backend, quantized_attention
from surestep.ops.selfcheck import check_kernels


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its variants by device.

    def get_current_stream(self, device):
        return 0


def main(capability):
    is_hopper = capability == 90
    variants = {}

    def compile_only(kernel, device, programs, buffers, sizes, constants, warps=4, stages=1):
        options = compile_options(warps, stages, is_hopper)
        variant = kernel.jitted.warmup(*buffers, *sizes, *constants, is_hopper, grid=(1,), **options)
        assert variant.metadata.enable_fp_fusion
        variants[variant.hash] = variant.name, variant.metadata.shared

    os.environ["SURESTEP_KERNELS"] = "triton"
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"  # The default of Triton 3.10.
    triton.runtime.driver.set_active(AbsentGpu(capability))
    Kernel.__call__ = compile_only
    backend._unfit_device = lambda device: None
    backend.uses_tma = is_hopper
    quantized_attention.format_for = lambda device: ops.FP8 if capability >= 89 else ops.INT8
    quantized_attention.has_gluon = lambda device: is_hopper
    launch.has_large_shared_memory = lambda device: capability in (80, 90, 100)

    def blank(*shape):
        return torch.zeros(shape, dtype=torch.float16)

    errors = [check.error for check in check_kernels(torch.device("cpu"), (torch.float16,)) if check.error]
    assert not errors, errors
    # The widest of each, which the self-check's small shapes do not reach.
    ops.attention(*[blank(1, 4, 320)] * 3, 2, few_keys=True)
    ops.attention(*[blank(1, 4, 256)] * 3, 2, lanes=2)
    ops.layer_norm(blank(1, 4, 1280), blank(1280), blank(1280), 1e-5, blank(1, 4, 1280))
    ops.geglu(blank(4, 640), blank(256, 640), blank(256))
    ops.conv_over_frames(blank(2, 2, 2, 320), blank(320, 320, 3, 1, 1), None, 2)
    ops.upsample_conv(blank(1, 2, 2, 64), blank(320, 64, 3, 3), blank(320))
    x, norm = blank(1, 4, 640), blank(640)
    ops.adaptive_norm(x, ops.Norm(None, None, 1e-6), out_format=ops.INT8)
    if capability == 86:  # These are alike on every GPU.
        ops.adaptive_rms_norm(x, ops.Norm(norm, None, 1e-6), out_format=ops.INT8)
        ops.layer_norm(x, norm, norm, 1e-5, x, out_format=ops.INT8)
        ops.quantize(blank(1, 3072), blank(1, 12288), ops.INT8)
    if capability >= 89:
        weight = ops.quantize(blank(256, 640))
        ops.quantize(blank(1, 3072), blank(1, 12288))
        ops.adaptive_norm(x, ops.Norm(None, None, 1e-6), out=ops.Quantized.empty(x.shape, x))
        ops.geglu(ops.layer_norm(x, norm, norm, 1e-5, x, out_format=ops.FP8)[1][0], weight, blank(256))
        head, rope = ops.Norm(blank(128), blank(128), 1e-6), (blank(2, 128), blank(2, 128))
        spans = [quantized_attention.Span(2, head, head, tables) for tables in (None, rope)]
        quantized_attention.normed_attention(blank(1, 4, 3 * 3072), spans, 24)
    if is_hopper:
        quantized_attention.quantized_attention(*[blank(1, 4, 64)] * 3, 1)
        x = ops.FeatureMap(blank(1, 2, 2, 640))
        hidden = ops.group_norm(x, norm, norm, 32, 1e-5, out_format=ops.FP8)
        ops.fp8_conv(hidden, ops.quantize(blank(320, 9 * 640)), None)
    print(json.dumps(list(variants.values())), flush=True)


if __name__ == "__main__":
    for line in sys.stdin:
        main(int(line))
