"""Why something does not run fast. Control flow reads a reason's code, and users read its text."""

from dataclasses import dataclass
from enum import Enum, auto


class Code(Enum):
    UNSUPPORTED = auto()
    IGNORED = auto()
    HOOKED = auto()
    PROCESSOR = auto()
    # Another library has quantized the layer. Calling it is no fallback.
    PREQUANTIZED = auto()
    NEEDS_GRADIENTS = auto()
    NOT_FINITE = auto()


@dataclass(frozen=True)
class Reason:
    """`text` continues a sentence that begins with the name of a layer or a model."""

    text: str
    code: Code = Code.UNSUPPORTED

    def __str__(self) -> str:
        return self.text

    def after(self, subject: str) -> "Reason":
        """The same cause, told of the module that contains the layer."""
        return Reason(f"{subject} {self.text}", self.code)

    @property
    def is_expected(self) -> bool:
        """Whether the user asked for diffusers' code, so that even `strict` allows it."""
        return self.code in (Code.IGNORED, Code.NEEDS_GRADIENTS)


IGNORED = Reason("is ignored", Code.IGNORED)
REPLACED = Reason("has a replaced forward")


def has_processor(processor: object) -> Reason:
    return Reason(f"has the processor {type(processor).__name__}", Code.PROCESSOR)
