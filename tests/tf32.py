"""On a CPU, the arithmetic of a Hopper GPU that allows TF32 in its convolutions."""

import sys

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from surestep.weights.channels_last import as_stored


def to_tf32(x):
    """To the nearest number with ten bits of mantissa."""
    return ((as_stored(x).view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Tf32Convolutions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.conv2d, F.conv3d) and args[0].is_cpu and torch.backends.cudnn.allow_tf32:
            args = (*map(to_tf32, args[:2]), *args[2:])
        return function(*args, **kwargs or {})


def allow_tf32(monkeypatch, device):
    """A CPU then rounds to fp16 in the ops' references. Returns a list of the fp16 convolutions' inputs."""
    module, inputs = sys.modules["surestep.ops.fp16_conv"], []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    if device.type == "cpu":
        monkeypatch.setattr(module, "takes_fp16", lambda weight, *_: True)
        monkeypatch.setattr(sys.modules["surestep.ops.linear"], "_is_faster_as_conv", lambda x: False)
    convolve = module._fp16_conv
    monkeypatch.setattr(module, "_fp16_conv", lambda x, *rest: inputs.append(x.dtype) or convolve(x, *rest))
    return inputs
