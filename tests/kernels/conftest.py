import pytest
import torch

from surestep.ops import backend
from surestep.utils.metrics import distance

# Two or three roundings of the result's dtype.
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}


@pytest.fixture(params=list(TOLERANCES), ids=str)
def dtype(request, kernel_device):
    if request.param == torch.bfloat16 and kernel_device.type == "cpu":
        pytest.skip("Triton's interpreter has no bf16")
    return request.param


@pytest.fixture
def draw(kernel_device, dtype):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0, mean=0.0):
        return (torch.randn(shape, generator=generator) * scale + mean).to(kernel_device, dtype)

    return draw


@pytest.fixture
def assert_close(dtype):
    def assert_close(result, reference):
        assert (result.shape, result.dtype) == (reference.shape, dtype)
        assert reference.dtype == torch.float64
        assert distance(result, reference) < TOLERANCES[dtype]

    return assert_close


@pytest.fixture(params=["TMA", "masked loads"])
def own(request, kernel_device, dtype, monkeypatch):
    """Takes `conv` or `geglu`, and gives the name of the kernel in this form. fp32 has none."""
    by_tma = request.param == "TMA"
    if (by_tma and not backend.has_tma(kernel_device)) or (not by_tma and dtype == torch.float32):
        pytest.skip("this GPU or dtype has no such form")
    monkeypatch.setattr(backend, "uses_tma", by_tma)
    return lambda name: None if dtype == torch.float32 else name if by_tma else f"masked_{name}"
