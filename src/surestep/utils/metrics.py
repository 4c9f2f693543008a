"""How far a result is from a reference. Images are [images, channels, height, width], from -1 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5


def distance(result: Tensor, reference: Tensor) -> float:
    """‖result − reference‖ / ‖reference‖."""
    if result.device != reference.device:
        result, reference = result.cpu(), reference.cpu()
    # A GPU sums pairwise, and may have no room for a real activation in fp64.
    dtype = torch.float64 if result.is_cpu or reference.dtype == torch.float64 else torch.float32
    reference = reference.to(dtype)
    return ((result.to(dtype) - reference).norm() / reference.norm()).item()


def psnr(real: Tensor, fake: Tensor) -> Tensor:
    return -10 * ((real - fake) / 2).square().mean().clamp_min(1e-10).log10()


def ssim(real: Tensor, fake: Tensor) -> Tensor:
    """Of each pair of images, with the Gaussian window of Wang et al., 2004."""
    side = min(_SSIM_WINDOW, *real.shape[2:])
    # In float64: variances are differences of near-equal means, and a GPU would take those in TF32.
    taps = (
        (-((torch.arange(side).double() - (side - 1) / 2) ** 2) / (2 * _SSIM_SIGMA**2))
        .softmax(0)
        .to(real.device)
    )

    def local_mean(images: Tensor) -> Tensor:
        planes = images.flatten(0, 1)[:, None]
        return F.conv2d(F.conv2d(planes, taps.view(1, 1, -1, 1)), taps.view(1, 1, 1, -1))

    x, y = (real.double() + 1) / 2, (fake.double() + 1) / 2
    x_mean, y_mean = local_mean(x), local_mean(y)
    product, squares = x_mean * y_mean, x_mean.square() + y_mean.square()
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (local_mean(x * y) - product) + 0.03**2) / (
        local_mean(x * x + y * y) - squares + 0.03**2
    )
    return (brightness * structure).view(len(real), -1).mean(1).float()
