"""The one measure of how far a result is from what it should be."""

from torch import Tensor


def distance(result: Tensor, reference: Tensor) -> float:
    """‖result − reference‖ / ‖reference‖."""
    reference = reference.cpu().double()
    return ((result.cpu().double() - reference).norm() / reference.norm()).item()
