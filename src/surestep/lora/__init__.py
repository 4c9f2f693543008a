"""LoRAs merged into a pipeline's live weights: a step costs nothing extra, and removal is exact."""

from surestep.lora.api import activate, active, delete, load, loaded

__all__ = ["activate", "active", "delete", "load", "loaded"]
