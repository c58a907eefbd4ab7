"""Writes C++ literals and comments.

Users' text is escaped, also against CMake's configure_file, which reads it first.
"""

import re
import textwrap
from collections.abc import Iterable

import numpy as np

from generators.dtypes import Array, DType, is_float, name_of

INTEGERS = {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PLAIN = r"\w !#%&'()*+,\-./:;<=>\[\]^`{|}~"  # needs no escape; leaves out CMake's $ and @, and the ? of trigraphs


def string(text: str) -> str:
    data = text.encode(errors="surrogateescape").decode("latin-1")
    literal = '"' + re.sub(f"[^{_PLAIN}]", lambda found: f"\\{ord(found[0]):03o}", data, flags=re.ASCII) + '"'
    return f"std::string({literal}, {len(data)})" if "\0" in text else literal


def comment(lines: Iterable[str], indent: str = "") -> list[str]:
    plain = (re.sub(f'[^{_PLAIN}?"]|\\?(?=\\?)', "_", line, flags=re.ASCII) for line in lines)
    return [f"{indent}// {part}" for line in plain for part in textwrap.wrap(line, 116 - len(indent))]


def real(value: float, double: bool = False) -> str:
    """The shortest C++ literal that gives this very float or double again."""
    kind = "double" if double else "float"
    if not np.isfinite(value):
        sign = "-" if value < 0 else ""
        return f"{sign}std::numeric_limits<{kind}>::{'quiet_NaN' if np.isnan(value) else 'infinity'}()"
    return repr(float(value)) if double else f"{np.float32(value)!s}f"


def integer(value: int) -> str:
    if value == -(2**63):
        return "INT64_MIN"
    return f"{value}u" if value >= 2**63 else str(value)


def elements(array: Array) -> list[str]:
    """A C++ literal for each element.

    Floats of any width below 64 bits are written as float, which holds them exactly.
    """
    dtype: DType = array.dtype
    if is_float(dtype):
        return [real(value, dtype == np.float64) for value in array.astype(np.float64).ravel().tolist()]
    if name_of(dtype) == "string":
        return [string(text) for text in array.flat]
    return [str(value).lower() if dtype.kind == "b" else integer(value) for value in array.ravel().tolist()]


def braces(items: Iterable[str], indent: str) -> str:
    lines = [""]
    for item in items:
        if lines[-1] and len(indent) + len(lines[-1]) + len(item) > 110:
            lines.append("")
        lines[-1] += f"{item}, "
    if len(lines) == 1 and len(lines[0]) < 50:
        return "{" + lines[0].removesuffix(", ") + "}"
    return "{\n" + "".join(f"{indent}    {line.rstrip()}\n" for line in lines) + indent + "}"


def sizes(shape: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, shape)) + "}"
