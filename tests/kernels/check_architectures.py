"""Kernels compile for each supported GPU, and fit its shared memory. Nothing is run."""

import json
import os
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
EVERYWHERE = {"moments", "merge_moments", "affine", "layer_norm", "gate", "attention", "softmax"}
EVERYWHERE |= {"phase_filters", "weave", "coarsen", "small_norm", "modulate", "modulation_sums", "unmodulate"}
EVERYWHERE |= {
    "adaptive_norm",
    "head_norm",
    "pixel_norm",
    "pixel_norm_gradients",
    "rms_norm",
    "swiglu",
    "split_head_norm",
    "pad_clip",
    "quantize",
    "int8_matmul",
    "residual",
    "blend",
    "im2col",
    "tap_products",
    "tap_sums",
    "quantize_queries",
    "quantize_keys",
    "norm_queries",
    "key_means",
    "norm_keys",
}
ELSEWHERE = {"masked_conv", "masked_geglu", "quantized_attention"}
ON_HOPPER = {"int8_tma_matmul", "fp8_conv", "conv", "geglu", "fp16_filters", "quantized_tma_attention"}
ON_HOPPER |= {"quantized_gluon_attention", "paired_conv"}


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    pytest.importorskip("triton")
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton")),
        "TRITON_DISABLE_LINE_INFO": "1",  # Only debuggers read it, and it takes a sixth of the time.
    }
    argv = [sys.executable, Path(__file__).with_name("compile_ahead.py")]
    with Popen(argv, env=environment, stdin=PIPE, stdout=PIPE, text=True) as process:
        yield process


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_and_fit(capability, compiler):
    print(capability, file=compiler.stdin, flush=True)
    line = compiler.stdout.readline()
    assert line, "the compiler failed; see the captured stderr"
    variants = json.loads(line)
    assert {name.removesuffix("_kernel") for name, _ in variants} == EVERYWHERE | (
        ON_HOPPER if capability == 90 else ELSEWHERE
    )
    assert [variant for variant in variants if variant[1] > 1024 * SHARED_KIB[capability]] == []
