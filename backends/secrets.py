"""Keeps secrets out of the settings and variables that are handed over with results."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd$|token(?!s|iz)|credential|auth|cookie|licen[cs]e|signature"
    r"|key(_?id)?$|(^|_)(pass|pat|dsn)$",
    re.IGNORECASE,
)
# A password or a key within an address, and the forms of well-known tokens.
_SECRET_VALUE = re.compile(
    r"://[^/\s]*@|(?i:(token|key|sig|secret|password)=)|Bearer |PRIVATE KEY"
    r"|\b(sk-|gh[pousr]_|hf_|xox[a-z]-|AKIA|eyJ)[\w-]{12}"
)


def _hidden(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and not _SECRET_NAME.search(name):
        return without_secrets(value)
    is_reference = isinstance(value, str) and re.fullmatch(r"\$\w+|\$\{\w+\}", value)
    if isinstance(value, bool) or is_reference or not (_SECRET_NAME.search(name) or _SECRET_VALUE.search(str(value))):
        return [_hidden(name, one) for one in value] if isinstance(value, list) else value
    return "${" + re.sub(r"\W", "_", name, flags=re.ASCII).upper() + "}"


def without_secrets(table: Mapping[str, Any]) -> dict[str, Any]:
    """What looks like one becomes a variable such as `${API_KEY}`, which `repro.py` takes from its environment."""
    return {name: _hidden(name, value) for name, value in table.items()}
