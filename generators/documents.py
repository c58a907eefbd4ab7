"""Reads the text files that users write, and checks their tables."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import webencodings

from generators.errors import InputError, nearest

# The types of keys, each with what a message calls it. A Literal's choices speak for themselves.
_Filled = Annotated[str, msgspec.Meta(min_length=1)]  # with a `pattern`, msgspec before 0.23 crashes in a union
Text = Annotated[str, "a string"]
FilledText = Annotated[_Filled, "a string that is not empty"]
PathText = Annotated[_Filled, "a path"]
Texts = Annotated[_Filled | list[_Filled], "a list of strings"]  # one string may stand for it
Positive = Annotated[int, msgspec.Meta(ge=1), "a positive whole number"]
Flag = Annotated[bool, "true or false"]
Table = Annotated[dict[str, Any], "a table"]


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows PowerShell writes."""
    try:
        return webencodings.decode(path.read_bytes(), "utf-8", errors)[0]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = "; put a path with backslashes in 'single quotes'" * any(w in str(error) for w in ("hex", "Unescaped"))
        raise InputError(f"{path}: it is not TOML: {error}{hint}") from None


def _stripped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_stripped, value))
    return value.strip() if isinstance(value, str) else value


def checked_value(value: Any, wanted: Any, key: str) -> Any:
    try:
        msgspec.convert(_stripped(value), wanted)  # a blank string counts as empty
        return msgspec.convert(value, wanted)
    except msgspec.ValidationError:
        words = " or ".join(map(repr, get_args(wanted))) if get_origin(wanted) is Literal else get_args(wanted)[-1]
        raise InputError(f"{key} must be {words}, not {value!r}") from None


def checked(table: Mapping[str, Any], keys: Mapping[str, Any], shown: str) -> dict[str, Any]:
    """`shown` is the format of a key in messages."""
    for key in table:
        if key not in keys:
            raise InputError(
                f"unknown key {shown.replace('{}', key)}{nearest(key, keys) or '; valid: ' + ', '.join(keys)}"
            )
    return {key: checked_value(value, keys[key], shown.replace("{}", key)) for key, value in table.items()}


def listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)
