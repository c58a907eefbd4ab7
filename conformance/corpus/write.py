"""Writes the corpus's files and its manifest, into a folder or an archive."""

import io
import json
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.kinds import KINDS
from conformance.case_folders import check_unchanged
from conformance.corpus.case import CorpusCase, Unfit
from conformance.corpus.chosen import Chosen, read_chosen
from conformance.known.entries import KnownFinding
from conformance.known.load import load_known
from conformance.ops import evidence_of
from generators.dtypes import adapter_dtype
from generators.traits import ABSENT, Traits, is_relation, traits
from reports.records import installed_version
from reports.store import write_files

FORMAT, MANIFEST = 1, "manifest.json"
# Of the traits that are listed; the others would double the manifest's size.
_ASPECTS = ("", "dtype", "source", "attribute")
_AS_HARNESSES_RUN_IT = {"ort-default": "ort"}  # harnesses run ONNX Runtime with its optimiser and its threads
_WITHOUT_USE = ("shapes", "sizes", "empty initializer", "consumer")
# Git on Windows may take a small tensor for text, and change it.
_KEEP_LINE_ENDS = b"*.onnx binary\n*.pb binary\nconfig.txt -text\ndata.json -text\nmanifest.json -text\n"


def _tensors(one: CorpusCase) -> str:
    """The trait `tensors` of a case: the kind of tensor that a harness must be able to pass in and out."""
    case = one.case
    if any(slot.sparse and given and not given.constant for slot, given in zip(case.schema.inputs, case.inputs)):
        return "sparse"
    if one.in_place:
        return "in place"
    dtypes = (value.dtype for value in (*case.fed().values(), *one.spec.outputs))
    return "plain" if all(adapter_dtype(dtype) == dtype for dtype in dtypes) else "narrow"


def _traits(one: CorpusCase, chosen: Chosen) -> Traits:
    found = {
        key: value
        for key, value in traits(one.case).items()
        if key.partition(".")[2] in _ASPECTS and key not in _WITHOUT_USE and not is_relation(key) and value != ABSENT
    }
    return {"form": "common" if chosen.common else "rare", "tensors": _tensors(one), **found}


@dataclass
class Corpus:
    files: dict[str, bytes] = field(default_factory=dict)
    cases: list[dict[str, Any]] = field(default_factory=list)  # as the manifest has them
    strays: list[str] = field(default_factory=list)  # the ids of cases that have come out otherwise on this machine

    def add(self, chosen: Chosen, known: Mapping[str, KnownFinding]) -> None:
        try:
            one = CorpusCase(chosen.case(known))
        except Unfit:
            self.strays.append(chosen.id)
            return
        if one.id != chosen.id:
            self.strays.append(chosen.id)
        path, backends = f"{chosen.op}/{one.id}", (known[name].backend for name in chosen.known)
        self.files |= {f"{path}/{name}": content for name, content in one.files.items()}
        self.cases.append(
            {
                "id": one.id,
                "op": chosen.op,
                "path": path,
                "traits": _traits(one, chosen),
                "known": chosen.known,
                "failed_by": sorted({_AS_HARNESSES_RUN_IT.get(name, name) for name in backends}),
                "refused_by": chosen.refused_by,
                "readings": chosen.readings,
            }
        )

    def add_manifest(self, known: Mapping[str, KnownFinding]) -> None:
        """Adds the manifest to the files. It has a line for each case, since users check it in."""
        faults = [known[name] for name in sorted({name for case in self.cases for name in case["known"]})]
        about = {
            "format": FORMAT,
            "opconform": installed_version("opconform"),
            "releases": {name: KINDS[name].listed for name in ("ort", "openvino")},
            "evidence": {op: evidence_of(op) for op in dict.fromkeys(case["op"] for case in self.cases)},
            "faults": {entry.id: {"backend": entry.backend, "reason": entry.reason} for entry in faults},
        }
        cases = ",\n".join(json.dumps(case, separators=(",", ":")) for case in self.cases)
        head = json.dumps(about, indent=1).removesuffix("\n}")
        self.files[MANIFEST] = f'{head},\n "cases": [\n{cases}\n]\n}}\n'.encode()

    def write(self, out: Path) -> None:
        """Writes the files into `out`. The manifest comes last, so a folder that has one is complete."""
        check_unchanged(out, {MANIFEST: self.files[MANIFEST]} | self.files)
        write_files(out, self.files)

    def as_zip(self) -> bytes:
        """The corpus as a zip archive. It has no dates, so that equal cases give an equal archive."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in self.files.items():
                info = zipfile.ZipInfo(f"corpus/{name}")
                info.external_attr = 0o644 << 16
                archive.writestr(info, content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def notes(self) -> list[str]:
        if not self.strays:
            return []
        return [
            f"warning: {len(self.strays)} of the cases, such as {self.strays[0]}, differ here from those of the "
            f"published corpus, most likely since NumPy {installed_version('numpy')} draws other numbers. They have "
            "new ids, or are left out if `allclose` cannot judge them. They may show known faults that the manifest "
            "does not list for them."
        ]


def corpus_of(ops: Collection[str]) -> Corpus:
    corpus, known = Corpus({".gitattributes": _KEEP_LINE_ENDS}), {entry.id: entry for entry in load_known()}
    for chosen in read_chosen():
        if chosen.op in ops:
            corpus.add(chosen, known)
    corpus.add_manifest(known)
    return corpus
