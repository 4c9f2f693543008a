from surestep_onediff.deployable import logger
from surestep_onediff.environment import (
    parse_boolean_from_env,
    parse_integer_from_env,
    set_boolean_env_var,
    set_integer_env_var,
)

__all__ = [
    "logger",
    "parse_boolean_from_env",
    "parse_integer_from_env",
    "set_boolean_env_var",
    "set_integer_env_var",
]
