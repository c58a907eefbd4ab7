"""The list of the corpus's cases, which `tools.choose_corpus` writes. It holds their recipes, and not their tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from conformance.known.entries import KnownFinding
from generators.case import Case
from generators.choices import Recipe
from generators.folder import read_cases
from generators.recipes import build
from reports.store import write_atomically

CHOSEN = Path(__file__).with_name("chosen.json")


class Chosen(msgspec.Struct, omit_defaults=True):
    op: str
    id: str = ""  # the id that the case had when it was chosen
    # The case is a known finding's witness, or else is built from a recipe. A recipe's picks go by name, so a new
    # choice in a generator changes no case.
    witness: str = ""
    seed: int = 0
    picks: dict[str, int] = {}
    real: bool = False
    # What the listed releases made of the case:
    common: bool = False  # an ordinary form, which ONNX Runtime passes and OpenVINO does not refuse
    known: list[str] = []
    refused_by: list[str] = []
    readings: dict[str, str] = {}  # each runtime's reading, where that is not the spec's own

    def case(self, known: Mapping[str, KnownFinding]) -> Case:
        if self.witness:
            return read_cases(known[self.witness].witness)[0]
        return replace(build(Recipe(self.op, self.seed, self.picks, real=self.real))[1], consumer=False)


def read_chosen() -> list[Chosen]:
    return msgspec.json.decode(CHOSEN.read_bytes(), type=list[Chosen])


def write_chosen(chosen: Iterable[Chosen]) -> None:
    """Writes the list with a line for each case, so that a diff shows which cases changed."""
    lines = (msgspec.json.encode(one) for one in sorted(chosen, key=lambda one: one.id))
    write_atomically(CHOSEN, b"[\n" + b",\n".join(lines) + b"\n]\n")
