"""Finds each smallest piece of a model on which a backend stops, or parts from the reference."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator

from backends.process import Backend, Outcome
from conformance.compare.cuts import Cuts, Piece
from conformance.compare.distance import is_beyond_rounding, precision_of
from conformance.model_file import ModelFile
from conformance.models.segments import run_beside
from generators.dtypes import to_adapter

# Windows overlap by half, so a fusion of up to 48 nodes lies within one. Short ones come first, being cheap.
WINDOWS = 4, 16, 96


class Search:
    def __init__(self, cuts: Cuts, model: ModelFile, backend: Backend) -> None:
        self._cuts, self._model, self._backend = cuts, model, backend
        self._precision = precision_of(backend)
        self._ends: dict[frozenset[int], str] = {}

    def run(self, piece: Piece) -> Outcome:
        feeds = {name: to_adapter(value) for name, value in piece.inputs.items()}
        return run_beside(self._backend, self._model, piece.proto, [feeds])

    def end_of(self, members: Collection[int]) -> str:
        """How the backend stops on these nodes, or "differs", or nothing if it agrees."""
        if (key := frozenset(members)) not in self._ends:
            piece, end = self._cuts.piece(members), ""
            if piece.expected and (outcome := self.run(piece)).status != "ran":
                end = outcome.status
            elif piece.expected and is_beyond_rounding([*piece.expected.values()], outcome.outputs[0], self._precision):
                end = "differs"
            self._ends[key] = end
        return self._ends[key]

    def _shortest(self, start: int, limit: int) -> range:
        """Of the ranges that show something, the one that ends first and begins last."""
        end = start + 1 + bisect_left(range(start + 1, limit), True, key=lambda n: bool(self.end_of(range(start, n))))
        reach = next(n for n in (1, 4, 16, end - start) if n >= end - start or self.end_of(range(end - n, end)))
        lengths = range(1, min(reach, end - start))
        return range(end - 1 - bisect_left(lengths, True, key=lambda n: bool(self.end_of(range(end - n, end)))), end)

    def _pruned(self, found: range) -> list[int]:
        """Without the nodes that only happen to lie between."""
        members, end, size = list(found), self.end_of(found), len(found) // 2
        while size:
            for first in range(1, len(members) - 1, size)[::-1]:
                fewer = members[:first] + members[min(first + size, len(members) - 1) :]
                members = fewer if self.end_of(fewer) == end else members
            size //= 2
        return members

    def pieces(self, on_position: Callable[[int], None], whole: bool = False) -> Iterator[Piece]:
        """In the model's order. With `whole`, a piece may span all of it."""
        start, count = 0, len(self._cuts.nodes)
        windows = (*WINDOWS, *[count] * whole)
        while start < count:
            on_position(start)
            self._cuts.forget(start)
            limits = (min(start + length, count) for length in windows)
            if limit := next((one for one in limits if self.end_of(range(start, one))), 0):
                found = self._shortest(start, limit)
                yield self._cuts.piece(self._pruned(found))
                start = found.start + 1
            else:
                start = count if start + windows[-1] >= count else start + windows[-1] // 2
