from surestep_onediff.deployable import DeployableModule, compile, oneflow_compile
from surestep_onediff.options import CompileOptions, OneflowCompileOptions, compile_options
from surestep_onediff.options import compiler_config as oneflow_compiler_config

__all__ = [
    "CompileOptions",
    "DeployableModule",
    "OneflowCompileOptions",
    "compile",
    "compile_options",
    "oneflow_compile",
    "oneflow_compiler_config",
]
