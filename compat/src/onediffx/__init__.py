"""OneDiff's names for pipelines, on surestep."""

from onediff import __version__, version_tuple
from surestep_onediff.options import CompileOptions, OneflowCompileOptions, compile_options, compiler_config
from surestep_onediff.pipelines import compile_pipe, load_pipe, save_pipe
from surestep_onediff.quantization import quantize_pipe

__all__ = [
    "CompileOptions",
    "OneflowCompileOptions",
    "__version__",
    "compile_options",
    "compile_pipe",
    "compiler_config",
    "load_pipe",
    "quantize_pipe",
    "save_pipe",
    "version_tuple",
]
