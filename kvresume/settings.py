"""The settings that users give in ``kv_connector_extra_config``."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
)

MEMORY_STORE = "memory"
_SIZE = "a size of 1MiB or more, such as 20MiB, 16GB or a number of bytes"
_SECONDS = "a number of seconds above zero"


class SettingsError(ValueError):
    """A setting that must stop start-up."""


def bad_setting(key: str, value: object, accepted: str) -> SettingsError:
    return SettingsError(f"kvresume setting {key}={value!r} is not valid: expected {accepted}")


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("pydantic would read it as 0 or 1")
    return value


def _whole_size(value: object) -> object:
    if not re.fullmatch(r"\d+(\.\d+)? ?([kmgt]i?b|b)?", str(value), re.IGNORECASE):
        raise ValueError("pydantic would read what it can and ignore the rest")
    return value


_NotBool = BeforeValidator(_not_bool)
Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(ge=2**20, lt=2**63)]
Seconds = Annotated[float, _NotBool, Field(gt=0, allow_inf_nan=False)]
Port = Annotated[int, _NotBool, Field(ge=0, le=65535)]


class Settings(BaseModel):
    """Each description completes the sentence "expected ..." in an error message."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    store: str = Field(
        default_factory=lambda: platformdirs.user_cache_dir("kvresume"),
        description="a folder or 'memory' (this release has no stores behind a URL)",
    )
    store_size: Size = Field(default=ByteSize(32 * 2**30), description=_SIZE)
    host_memory: Size = Field(default=ByteSize(4 * 2**30), description=_SIZE)
    host_mode: Literal["cache", "buffer"] = Field(
        default="cache", description="'cache' or 'buffer'"
    )
    lookup_timeout: Seconds = Field(default=10.0, description=_SECONDS)
    max_wait: Seconds = Field(default=60.0, description=_SECONDS)
    admission: Literal["on", "shadow", "off"] = Field(
        default="on", description="'on', 'shadow' or 'off'"
    )
    status_host: str = Field(
        default="127.0.0.1", min_length=1, description="a host name or an IP address"
    )
    status_port: Port | None = Field(
        default=8377, description="a port from 1 to 65535, 0 for any free port, or 'off'"
    )

    @field_validator("store")
    @classmethod
    def _folder_or_memory(cls, store: str) -> str:
        if not store.strip() or "://" in store or "\0" in store:
            raise ValueError("not a folder")
        try:
            Path(store).expanduser()
        except RuntimeError as error:  # ~ and an unknown user
            raise ValueError(str(error)) from error
        return store

    @field_validator("status_port", mode="before")
    @classmethod
    def _off_is_no_port(cls, port: object) -> object:
        return None if port == "off" or port is False else port

    @property
    def folder(self) -> Path | None:
        """The store's folder, or None when host memory is the only tier."""
        return None if self.store == MEMORY_STORE else Path(self.store).expanduser().absolute()


def parse_size(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(_whole_size(text)))


def parse_settings(given: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        keys = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
        raise SettingsError("; ".join(_explain(key, given.get(key)) for key in keys)) from None
    if settings.host_mode == "buffer" and settings.folder is None:
        raise bad_setting("host_mode", "buffer", "'cache', since store='memory' has no other tier")
    return settings


def _explain(key: str, value: object) -> str:
    fields = Settings.model_fields
    if key not in fields:
        close = difflib.get_close_matches(key.lower(), fields, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        return f"kvresume has no setting {key!r}: {hint}The settings are {', '.join(fields)}"
    if isinstance(value, str) and "://" in value:
        value = value.partition("://")[0] + "://..."  # a URL may hold a password
    return str(bad_setting(key, value, str(fields[key].description)))
