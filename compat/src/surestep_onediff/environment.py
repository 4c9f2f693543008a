"""OneDiff's helpers for environment variables."""

import os


def parse_boolean_from_env(env_var: str, default_value: bool | None = None) -> bool | None:
    value = os.environ.get(env_var)
    return default_value if value is None else value.lower() in ("1", "true", "yes", "on", "y")


def parse_integer_from_env(env_var: str, default_value: int | None = None) -> int | None:
    try:
        return int(os.environ[env_var])
    except (KeyError, ValueError):
        return default_value


def set_boolean_env_var(env_var: str, val: bool | None) -> None:
    set_integer_env_var(env_var, None if val is None else bool(val))


def set_integer_env_var(env_var: str, val: int | None) -> None:
    if val is None:
        os.environ.pop(env_var, None)
    else:
        os.environ[env_var] = str(int(val))
