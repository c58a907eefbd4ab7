"""Finds each smallest subgraph of a model on which a backend stops, or differs from the reference."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from backends.process import Backend, Outcome
from conformance.check.messages import without_particulars
from conformance.compare.cuts import Cuts, Piece
from conformance.compare.distance import floor_gap, gap, is_within, precision_of
from conformance.model_file import ModelFile
from conformance.models.segments import run_beside
from generators.dtypes import to_adapter

# Windows overlap by half, so a fusion of up to 48 nodes lies within one. Short ones come first, being cheap.
WINDOWS = 4, 16, 96
_PARTS = "parts"

Item = TypeVar("Item")


def first_that(holds: Callable[[Sequence[Item]], bool], items: Sequence[Item]) -> Item:
    """Bisects for the item that makes `holds` true, given that it is true of all the items together."""
    while len(items) > 1:
        half = items[: len(items) // 2]
        items = half if holds(half) else items[len(half) :]
    return items[0]


def run_piece(backend: Backend, model: ModelFile, piece: Piece) -> Outcome:
    feeds = {name: to_adapter(value) for name, value in piece.inputs.items()}
    return run_beside(backend, model, piece.proto, [feeds], whole=True)


class Search:
    def __init__(self, cuts: Cuts, model: ModelFile, backend: Backend) -> None:
        self._cuts, self._model, self._backend = cuts, model, backend
        self._precision = precision_of(backend)
        self._ends: dict[frozenset[int], str] = {}

    def _parts(self, piece: Piece, outcome: Outcome) -> bool:
        if piece.stretch.is_random:
            return False
        pairs = zip(piece.expected.values(), [*outcome.outputs[0], *[None] * len(piece.expected)])
        return not all(is_within(gap(right, got), floor_gap(right, self._precision)) for right, got in pairs)

    def _end_of(self, positions: Collection[int]) -> str:
        """How the backend ends on these nodes: the status of its stop, `_PARTS` if its values differ, or ""."""
        if (key := frozenset(positions)) not in self._ends:
            piece, end = self._cuts.piece(positions), ""
            if piece.expected and (outcome := run_piece(self._backend, self._model, piece)).status != "ran":
                end = outcome.status
            elif piece.expected and self._parts(piece, outcome):
                end = _PARTS
            self._ends[key] = end
        return self._ends[key]

    def _shortest(self, start: int, limit: int) -> range:
        """Of the ranges of nodes on which the backend stops or differs, the one that ends first and begins last."""
        end = start + 1 + bisect_left(range(start + 1, limit), True, key=lambda n: bool(self._end_of(range(start, n))))
        reach = next(n for n in (1, 4, 16, end - start) if n >= end - start or self._end_of(range(end - n, end)))
        lengths = range(1, min(reach, end - start))
        return range(end - 1 - bisect_left(lengths, True, key=lambda n: bool(self._end_of(range(end - n, end)))), end)

    def _pruned(self, found: range) -> list[int]:
        """The positions in `found`, without the nodes in between that the failure does not need."""
        positions, end, size = list(found), self._end_of(found), len(found) // 2
        while size:
            for first in range(1, len(positions) - 1, size)[::-1]:
                fewer = positions[:first] + positions[min(first + size, len(positions) - 1) :]
                positions = fewer if self._end_of(fewer) == end else positions
            size //= 2
        return positions

    def _stops_only_when_cut_out(self, positions: list[int], stop: Outcome | None) -> bool:
        """Whether a subgraph stops only because it is cut out, and so is not to blame.

        That is so if the whole model runs, or if the subgraph runs together with the nodes that follow it.
        """
        if self._end_of(positions) == _PARTS:
            return False
        if stop is None:
            return True
        own = run_piece(self._backend, self._model, self._cuts.piece(positions))
        if without_particulars(own.message) == without_particulars(stop.message):
            return False
        further = range(positions[0], min(positions[-1] + WINDOWS[1], len(self._cuts.order)))
        return self._end_of(further) in ("", _PARTS)

    def pieces(
        self, stop: Outcome | None = None, on_position: Callable[[int, int], None] = lambda done, total: None
    ) -> Iterator[list[int]]:
        """The node positions of each smallest failing subgraph, in the model's order.

        `stop` is how the whole model has stopped, if it has.
        """
        start, count = 0, len(self._cuts.order)
        while start < count:
            on_position(start, count)
            self._cuts.forget(start)
            limits = (min(start + length, count) for length in WINDOWS)
            if limit := next((one for one in limits if self._end_of(range(start, one))), 0):
                found = self._shortest(start, limit)
                if not self._stops_only_when_cut_out(positions := self._pruned(found), stop):
                    yield positions
                start = found.start + 1
            else:
                start = count if start + WINDOWS[-1] >= count else start + WINDOWS[-1] // 2
        self._cuts.forget()
