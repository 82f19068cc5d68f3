"""Converts settings to and from plain dicts, which any of JSON, TOML and YAML can hold."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from jaxckpt.errors import ConfigError


class Settings:
    """A dataclass of settings that can be converted to and from a plain dict."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values, without those that are None, as TOML has no null."""
        values = {field.name: getattr(self, field.name) for field in _fields(self)}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value is not None
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Builds settings from a dict. Missing keys take defaults; unknown ones are refused."""
        return cls._build(_mapping(cls, data))

    @classmethod
    def _build(cls, data: Mapping[str, Any]) -> Self:
        fields = _fields(cls)
        for key in data:
            _require_known(f"{cls.__name__} has no setting", key, [field.name for field in fields])
        for field in fields:
            if field.default is dataclasses.MISSING and field.name not in data:
                raise ConfigError(f"{cls.__name__} needs the setting {field.name!r}. Add it.")
        return cls(**data)


class Alternative(Settings):
    """A dataclass of settings whose class is itself a choice, which a dict holds under "kind"."""

    _kind: ClassVar[str] = ""

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values, with the class's short name under "kind"."""
        return {"kind": self._kind} | super().to_dict()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Builds settings from a dict. On the base class, "kind" chooses the subclass."""
        settings = dict(_mapping(cls, data))
        kinds = {c._kind: c for c in (*cls.__subclasses__(), cls) if c._kind}
        kind = settings.pop("kind", cls._kind)
        if not kind:
            raise ConfigError(f"{cls.__name__} needs the setting 'kind': {', '.join(kinds)}.")
        _require_known(f"{cls.__name__} has no kind", kind, list(kinds))
        return kinds[kind]._build(settings)


def _fields(settings: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(settings) if not field.name.startswith("_")]


def _mapping(cls: type, data: object) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise ConfigError(f"{cls.__name__}.from_dict takes a dict of settings, not {data!r}.")
    return data


def _require_known(complaint: str, name: object, known: Collection[str]) -> None:
    """Raises `complaint` about a `name` that is not `known`, and suggests the nearest one."""
    if name not in known:
        nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ConfigError(f"{complaint} {name!r}.{guess} It has: {', '.join(known) or 'none'}.")
