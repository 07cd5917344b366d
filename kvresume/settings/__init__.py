"""The settings that users give in ``kv_connector_extra_config``."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from kvresume.settings.address import AddressError, RedisAddress, parse_address
from kvresume.settings.location import BRACED, OTHER_VARIABLES, read_store, unquoted, with_variables
from kvresume.settings.location import MEMORY_STORE as MEMORY_STORE

DEFAULT_STORE_BYTES = 32 * 2**30
"""What ``store_size: auto`` comes to where neither the pool nor the storage says otherwise."""
TOKEN_VARIABLE = "KVRESUME_STATUS_TOKEN"
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SIZE = "'auto', or a size of 1MiB or more, such as 20MiB, 16GB or a number of bytes"
_WORD_SETTINGS = ("host_mode", "admission", "status_port")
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
    """As in vLLM's flags, a capital letter alone is binary: 16G is 16GiB, and 16g is 16GB."""
    # pydantic would read what it can and ignore the rest.
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)(b?)|b?)", str(value).strip(), re.I)
    if not found:
        raise ValueError("not a size")
    number, letter, binary, unit = found.groups("")
    return f"{number}{letter}{'i' if binary or (letter.isupper() and not unit) else ''}b"


def _auto_in_any_case(value: object) -> object:
    """A size can't be put in lower case, as other words are."""
    return "auto" if str(value).lower() in ("auto", "automatic") else value


@dataclass(frozen=True)
class Percent:
    value: float

    def __str__(self) -> str:
        return f"{self.value:g}%"


def _percent_or_size(value: object) -> Percent | int | None:
    text = str(value).strip().lower()
    if value is False or text in ("off", "none"):
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*%", text)):
        return int(TypeAdapter(Size).validate_python(value))
    if not 0 < float(found[1]) <= 100:
        raise ValueError("not a part of the whole")
    return Percent(float(found[1]))


def parse_duration(text: object) -> float:
    """A capital M is refused, since it could mean months."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdwSHDW]?)", str(text).strip())
    if not found:
        raise ValueError(f"{text!r} is not a time such as 90m, 12h, 7d or a number of seconds")
    return float(found[1]) * _UNIT_SECONDS[found[2].lower()]


def _weights_id(value: object) -> object:
    """A template that nobody filled in, or a rounded number, would name all versions alike."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        return value
    if re.search(OTHER_VARIABLES, text := with_variables(value)):
        raise AddressError("it has a variable that wasn't filled in")
    return None if text.lower() in ("auto", "off", "none", "null") else text


def _tidy(key: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    return unquoted(value).lower() if key in _WORD_SETTINGS else unquoted(value)


def _from_environment(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _from_environment(inner, str(name)) for name, inner in value.items()}
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(BRACED, value):  # it may be empty, as a session token often is
        return os.environ[found[1]] if found[1] in os.environ else with_variables(value)
    if key.endswith(("path", "dir")):
        return os.path.expanduser(with_variables(value))  # noqa: PTH111  it keeps the text as it is
    return value if is_secret(key, value) else with_variables(value, BRACED)


def is_secret(key: str, value: object) -> bool:
    return isinstance(value, str) and bool(re.search("password|secret|token|access_key", key, re.I))


def secrets_in(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif is_secret(key, value):
            yield value


_NotBool = BeforeValidator(_not_bool)
Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(ge=2**20, lt=2**63)]
SizeOrAuto = Annotated[Size | Literal["auto"], BeforeValidator(_auto_in_any_case)]
Seconds = Annotated[float, _NotBool, Field(gt=0, allow_inf_nan=False)]
SecondsOrAuto = Annotated[Seconds | Literal["auto"], BeforeValidator(_auto_in_any_case)]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
Port = Annotated[int, _NotBool, Field(ge=0, le=65535)]


class Settings(BaseModel):
    """Each description completes the sentence "expected ..." in an error message."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    store: Annotated[str, AfterValidator(read_store)] = Field(
        default_factory=lambda: platformdirs.user_cache_dir("kvresume"),
        description="a folder, 'memory' or a URL such as redis://host:6379",
        repr=False,
    )
    pages: dict[str, Any] | None = Field(
        default=None,
        description="an LMCache L2 adapter's configuration, with its type",
        repr=False,
    )
    store_lifetime: Duration | None = Field(
        default=None, description="a time above zero, such as 90m, 12h, 7d or a number of seconds"
    )
    store_size: SizeOrAuto = Field(default="auto", description=_SIZE)
    tenant_size: Annotated[Percent | int | None, PlainValidator(_percent_or_size)] = Field(
        default=None,
        description="a percentage up to 100, such as 25%, a size of 1MiB or more, or 'off'",
    )
    direct_io: bool = Field(default=False, description="true or false")
    host_memory: SizeOrAuto = Field(default="auto", description=_SIZE)
    host_mode: Literal["cache", "buffer"] = Field(
        default="cache", description="'cache' or 'buffer'"
    )
    weights_id: Annotated[Name | None, BeforeValidator(_weights_id)] = Field(
        default=None, description="a text in quotes that changes whenever the weights do"
    )
    lookup_timeout: Seconds = Field(default=10.0, description=_SECONDS)
    max_wait: SecondsOrAuto = Field(default="auto", description=f"'auto' or {_SECONDS}")
    make_way_after: Seconds = Field(default=5.0, description=_SECONDS)
    admission: Literal["on", "shadow", "off"] = Field(
        default="on", description="'on', 'shadow' or 'off'"
    )
    status_host: str = Field(
        default="127.0.0.1",
        pattern=r"^([^\s:/\[]+|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F.:]*(%\w+)?)$",
        description="a host name or an IP address, with no port",
    )
    status_port: Port | None = Field(
        default=8377, description="a port from 1 to 65535, 0 for any free port, or 'off'"
    )

    @field_validator("pages")
    @classmethod
    def _has_a_type(cls, pages: dict[str, Any] | None) -> dict[str, Any] | None:
        if pages is not None and not isinstance(pages.get("type"), str):
            raise ValueError("no type")
        return pages and _from_environment(pages)

    @field_validator("status_port", mode="before")
    @classmethod
    def _off_is_no_port(cls, port: object) -> object:
        return None if port == "off" or port is False else port

    @property
    def given_store_bytes(self) -> int | None:
        """None if ``store_size`` is ``auto``."""
        return None if self.store_size == "auto" else int(self.store_size)

    @property
    def given_host_bytes(self) -> int | None:
        """None if ``host_memory`` is ``auto``."""
        return None if self.host_memory == "auto" else int(self.host_memory)

    def tenant_cap_bytes(self, room_bytes: int) -> int | None:
        """The most that one tenant may hold of a tier with this much room."""
        size = self.tenant_size
        return int(room_bytes * size.value / 100) if isinstance(size, Percent) else size

    @property
    def folder(self) -> Path | None:
        if self.store == MEMORY_STORE or self.address:
            return None
        return Path(self.store).expanduser().absolute()

    @property
    def address(self) -> RedisAddress | None:
        if "://" not in self.store:
            return None
        address = parse_address(self.store)
        return replace(address, pages_type=self.pages["type"]) if self.pages else address


def parse_size(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(_whole_size(text)))


def size_text(size_bytes: int) -> str:
    return ByteSize(size_bytes).human_readable(separator=" ")


def parse_settings(given: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings.model_validate({key: _tidy(key, value) for key, value in given.items()})
    except ValidationError as error:
        causes = {str(p["loc"][0]): p.get("ctx", {}).get("error") for p in error.errors()}
        problems = (_explain(key, given.get(key), cause) for key, cause in causes.items())
        raise SettingsError("; ".join(problems)) from None
    if settings.host_mode == "buffer" and settings.store == MEMORY_STORE:
        raise bad_setting("host_mode", "buffer", "'cache', since store='memory' has no other tier")
    if settings.direct_io and not settings.folder:
        raise bad_setting("direct_io", True, "false, since store is not a folder")
    if settings.pages and not settings.address:
        raise SettingsError(
            "kvresume setting pages needs a directory on Redis: set store to its URL"
        )
    return settings


def _explain(key: str, value: object, cause: object) -> str:
    fields = Settings.model_fields
    if key not in fields:
        close = difflib.get_close_matches(key.lower(), fields, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        return f"kvresume has no setting {key!r}: {hint}The settings are {', '.join(fields)}"
    if key == "pages" or re.search("[@:=]" if key == "store" else "@|://", str(value)):
        value = "..."  # it may hold a password
    detail = f", but {cause}" if isinstance(cause, AddressError) else ""
    return str(bad_setting(key, value, f"{fields[key].description}{detail}"))
