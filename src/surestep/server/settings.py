"""What a server is started with."""

from dataclasses import dataclass, field
from pathlib import Path

from surestep.generation.request import Request
from surestep.server.access import Access


@dataclass(frozen=True, kw_only=True)
class Settings:
    # What clients call the model.
    name: str
    # Values for the fields that a request leaves out.
    defaults: Request
    access: Access = field(default_factory=Access)
    queue_capacity: int
    max_body_bytes: int
    # For video jobs, and images that are fetched by URL.
    folder: Path
    keep_seconds: float
