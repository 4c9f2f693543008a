from diffusers import EulerDiscreteScheduler

__all__ = ["EulerDiscreteScheduler"]
