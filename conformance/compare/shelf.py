"""Keeps a model's inner values, which together can be larger than the memory."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from generators.dtypes import is_sub_byte

_SHELVED_BYTES = 1 << 18


class Shelf:
    """Values by name. Large ones wait on disk."""

    _numbers = count()

    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, dict[str, Any]()

    def put(self, name: str, value: Any) -> None:
        self.drop(name)
        if isinstance(value, np.ndarray) and value.nbytes > _SHELVED_BYTES and value.dtype.kind != "O":
            (path := self._folder / f"{next(self._numbers)}.value").write_bytes(
                np.ascontiguousarray(value).view(np.uint8).data
            )
            value = path, value.dtype, value.shape
        self._held[name] = value

    def get(self, name: str) -> Any:
        value = self._held.get(name)
        return np.fromfile(value[0], np.uint8).view(value[1]).reshape(value[2]) if isinstance(value, tuple) else value

    def can_be_fed(self, name: str) -> bool:
        value = self._held.get(name)
        dtype = value[1] if isinstance(value, tuple) else getattr(value, "dtype", None)
        return dtype is not None and not is_sub_byte(dtype)

    def drop(self, name: str) -> None:
        if isinstance(value := self._held.pop(name, None), tuple):
            value[0].unlink()

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def names(self) -> set[str]:
        return set(self._held)

    def clear(self) -> None:
        for name in self.names():
            self.drop(name)

    close = clear
