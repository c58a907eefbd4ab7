"""Past and present keys or values, as (batch, heads, sequence, size)."""

from dataclasses import dataclass

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Reading, current, reading
from backends.oracle.core.expected import Output
from generators.dtypes import Array

KEYS_IN_STRIPES = Reading("cached keys are stored in stripes of 16 bytes")
KEYS_IN_ROWS = Reading("cached keys are stored row by row")


@dataclass(frozen=True)
class Cache:
    seen: Bounded  # what the queries attend to
    present: Bounded
    unused: Array  # true for the elements of `present` that are past the sequence's end

    def output(self) -> Output:
        return Output(self.present, open=self.unused)


def extended(past: Bounded | None, new: Bounded, filled: Array | None = None, beams: Array | None = None) -> Cache:
    """`filled` is the used length of a buffer that past and present share. `beams` is the cache indirection."""
    if past is None or filled is None:
        present = new if past is None else f.concatenate([past, new], axis=2)
        return Cache(present, present, np.zeros(present.shape, bool))
    start, end = filled.item(), filled.item() + new.shape[2]
    present, unused = past.copy(), np.zeros(past.shape, bool)
    present[:, :, start:end], unused[:, :, end:] = new, True
    earlier = past[:, :, :start] if beams is None else _along_beams(past, beams[..., :start])
    return Cache(f.concatenate([earlier, new], axis=2), present, unused)


def _along_beams(past: Bounded, beams: Array) -> Bounded:
    """The batch axis holds the beams of each prompt in turn. Each token comes from the beam that made it."""
    prompts, width, length = beams.shape
    rows = (beams + width * np.arange(prompts)[:, None, None]).reshape(prompts * width, length)
    return past.rearranged(lambda array: array[rows, :, np.arange(length)].swapaxes(1, 2))


def _stripe() -> int:
    return 16 // current().storage.itemsize


def _from_stripes(keys: Array) -> Array:
    batch, heads, length, size = keys.shape
    return keys.reshape(batch, heads, size // _stripe(), length, _stripe()).swapaxes(2, 3).reshape(keys.shape)


def _to_stripes(keys: Array) -> Array:
    batch, heads, length, size = keys.shape
    return keys.reshape(batch, heads, length, size // _stripe(), _stripe()).swapaxes(2, 3).reshape(keys.shape)


def _is_striped(keys: Bounded, by_spec: bool) -> bool:
    """Whether they are stored as (batch, heads, size / x, sequence, x), where x elements take 16 bytes."""
    layouts = (KEYS_IN_STRIPES, KEYS_IN_ROWS) if by_spec else (KEYS_IN_ROWS, KEYS_IN_STRIPES)
    return keys.shape[-1] % _stripe() == 0 and reading(*layouts) == KEYS_IN_STRIPES


def cross_keys(keys: Bounded) -> Bounded:
    """A 4-D `key` of a decoding step, which the search ops on CUDA have put into stripes like the past."""
    return keys.rearranged(_from_stripes) if _is_striped(keys, by_spec=False) else keys


def extended_keys(
    past: Bounded | None, new: Bounded, filled: Array | None, beams: Array | None, *, striped_by_spec: bool = True
) -> Cache:
    """As `extended`, for a decoding step, whose shared key buffer may be in stripes."""
    if past is None or filled is None or not _is_striped(new, striped_by_spec):
        return extended(past, new, filled, beams)
    cache = extended(past.rearranged(_from_stripes), new, filled, beams)
    return Cache(cache.seen, cache.present.rearranged(_to_stripes), _to_stripes(cache.unused))


def stacked(keys: Cache, values: Cache) -> Output:
    """Keys and values as one `present`. If their head sizes differ, the shorter is filled up with open elements."""
    size = max(keys.present.shape[-1], values.present.shape[-1])
    present = f.zeros(2, *keys.present.shape[:-1], size)
    unused = np.ones(present.shape, bool)
    for index, cache in enumerate((keys, values)):
        own = index, ..., slice(cache.present.shape[-1])
        present[own], unused[own] = cache.present, cache.unused
    return Output(present, open=unused)
