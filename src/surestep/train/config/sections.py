"""Read nested settings strictly: a key that nothing asks for is a mistake."""

import difflib
import os
from dataclasses import fields
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from surestep.errors import SurestepError

Schema = TypeVar("Schema")
_LARGEST = 2**63 - 1


def check_number(name: str, value: Any, least: float | None = None, most: float | None = None) -> None:
    if not isinstance(value, int | float):
        raise SurestepError(f"{name} must be a number, not {value!r}")
    if not abs(value) <= _LARGEST:
        raise SurestepError(f"{name} must be a finite number below 2^63, not {value}")
    if least is not None and value < least:
        raise SurestepError(f"{name} must be at least {least:,}, not {value}")
    if most is not None and value > most:
        raise SurestepError(f"{name} must be at most {most:,}, not {value}")


class Section:
    def __init__(self, values: Any, path: str = "") -> None:
        if values is not None and not isinstance(values, dict):
            raise SurestepError(f"{path} must hold keys and values, not {values!r}")
        self.values: dict[str, Any] = values or {}
        self._path = path
        self._known: set[str] = set()
        self._inner: list[Section] = []

    def name(self, key: str) -> str:
        return f"{self._path}.{key}".lstrip(".")

    def get(self, key: str, default: Any = None) -> Any:
        self._known.add(key)
        return self.values.get(key, default)

    def need(self, key: str) -> Any:
        if self.get(key) is None:
            raise self._missing(key)
        return self.values[key]

    def allow(self, *keys: str) -> list[str]:
        """Accept keys that have no effect. Returns those that are set."""
        self._known.update(keys)
        return [key for key in keys if key in self.values]

    def section(self, key: str) -> "Section":
        self._inner.append(inner := Section(self.get(key), self.name(key)))
        return inner

    def params(self, *targets: str) -> "Section":
        """The `params` of a section whose `target`, if it has one, is among `targets`."""
        target = self.get("target")
        if target is not None and targets and target not in targets:
            raise SurestepError(
                f"{self.name('target')} is {target}; surestep supports only {' and '.join(targets)}"
            )
        return self.section("params")

    def build(self, cls: type[Schema]) -> Schema:
        """A dataclass of settings from the keys that are its fields, each checked against its metadata."""
        declared = fields(cls)  # type: ignore[arg-type]
        given = {key: self.values[key] for key in self.allow(*(field.name for field in declared))}
        try:
            built: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(cls), given))
        except MissingMandatoryValue as error:
            raise self._missing(str(error.key)) from error
        except OmegaConfBaseException as error:
            raise SurestepError(f"{self.name(str(error.key))}: {str(error).splitlines()[0]}") from error
        for field in declared:
            value, choices = getattr(built, field.name), field.metadata.get("choices")
            if isinstance(value, int | float):
                check_number(self.name(field.name), value, *map(field.metadata.get, ("least", "most")))
            if choices is not None and value not in choices:
                allowed = " or ".join(str(choice) for choice in choices if choice is not None)
                raise SurestepError(f"{self.name(field.name)} must be {allowed}, not {value}")
            if value and field.metadata.get("is_path"):
                setattr(built, field.name, os.path.expanduser(value))
        return built

    def refuse_unknown(self) -> None:
        for key in self.values:
            if key not in self._known:
                near = difflib.get_close_matches(str(key), self._known, 1)
                raise SurestepError(
                    f"unknown key {self.name(key)}" + "".join(f"; is it {one}?" for one in near)
                )
        for inner in self._inner:
            inner.refuse_unknown()

    def _missing(self, key: str) -> SurestepError:
        near = difflib.get_close_matches(key, map(str, self.values.keys() - self._known), 1)
        return SurestepError(f"{self.name(key)} is missing" + "".join(f"; is {one} a typo?" for one in near))
