"""The file by which a saved case states a tolerance regression, so that `replay` fails while that stands."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from generators.errors import InputError

FILE, FORMAT = "regression.json", 1


@dataclass(frozen=True)
class Regression:
    """Each use is the case's largest error divided by its tolerance."""

    format: int
    use_before: float
    use_after: float
    max_use: float  # above which the regression stands

    def as_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def read_regression(folder: Path) -> Regression | None:
    """None for a case that is not about a tolerance regression."""
    if not (path := folder / FILE).is_file():
        return None
    try:
        found = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Regression)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if found.format != FORMAT:
        raise InputError(f"{path} has format {found.format}, which needs a newer opconform")
    return found
