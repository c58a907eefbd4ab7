"""The stored format, and what becomes of a file that is not in it."""

import dataclasses
import json
from random import Random

import pytest

from reports import records
from reports.store import read_run, write_run
from tests.reports.support import ROOT, SAMPLE, cell, command, stored


def bare(worst_use=0.1, known="ort-alpha", **cell_fields):
    """Only the fields that every results file has."""
    one = {"op": "Gelu", "backend": "ort", "counts": {"pass": 3, "mismatch": 1}, "loose": 0, "worst_use": worst_use}
    finding = {"op": "Gelu", "backend": "ort", "verdict": "mismatch", "cause": "c", "known": known, "case": "cases/a"}
    return {"format": 1, "cells": [one | cell_fields], "findings": [finding]}


def folder_with(folder, content, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "results.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return folder


def test_the_sample_of_format_1_is_read_without_loss(tmp_path):
    write_run(tmp_path, read_run(SAMPLE))
    sample, again = (json.loads(path.read_bytes()) for path in (SAMPLE, tmp_path / "results.json"))
    assert sample["cells"] and any(finding["picture"] for finding in sample["findings"])
    for key, value in sample.items():
        if key in ("cells", "findings"):  # later fields may be added
            assert all(old.items() <= new.items() for old, new in zip(value, again[key], strict=True))
        elif key == "backends":
            assert all(old.items() <= again[key][name].items() for name, old in value.items())
        else:
            assert again[key] == value


def test_the_docs_name_every_field():
    page = (ROOT / "docs/reference/results.md").read_text(encoding="utf-8")
    kinds = [kind for kind in vars(records).values() if dataclasses.is_dataclass(kind)]
    assert [field.name for kind in kinds for field in dataclasses.fields(kind) if f"`{field.name}`" not in page] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_required_fields_are_enough_and_unknown_ones_do_no_harm(tmp_path, capsys, encoding):
    old = folder_with(tmp_path / "old", bare(), encoding)
    new = folder_with(tmp_path / "new", bare(0.8, later_field=1) | {"another": []}, encoding)
    assert read_run(old).cells[0].state == "known"
    assert read_run(folder_with(tmp_path / "other", bare(known=None))).cells[0].state == "new"
    assert command(capsys, "diff", old, old) == (0, "No change\n")
    status, printed = command(capsys, "diff", old, new)
    assert status == 1 and "tolerance regression" in printed
    assert command(capsys, "report", old, new, "--out", tmp_path / "site")[0] == 0
    assert "1 regression" in (tmp_path / "site/index.html").read_text(encoding="utf-8")
    status, printed = command(capsys, "merge", old, new, "--out", tmp_path / "whole")
    assert status == 2 and "is not a shard" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(bare())[:60], "is truncated or is not JSON"),
        ("", "is truncated or is not JSON"),
        ("[" * 100_000, "is truncated or is not JSON"),
        ([1], "does not hold results of opconform"),
        ({"format": 1, "tests": []}, "does not hold results of opconform"),
        (bare() | {"format": True}, "does not hold results of opconform"),
        ({"format": 2}, "has format 2, which needs a newer opconform"),
        (bare(counts={"pass": "3"}), "cells[0].counts"),
        (bare(counts={"pass": -1}), "cells[0].counts"),
        (bare(counts={"flaky": 1}), "unknown verdict flaky"),
        (bare(float("nan")), "cells[0].worst_use"),
        (bare() | {"cells": bare()["cells"] * 2}, "2 cells of Gelu on ort"),
        (json.dumps(bare()).replace("cases/a", "../a"), "lies outside the run's folder"),
    ],
    ids=range(13),
)
def test_bad_results_get_one_line_and_change_nothing(tmp_path, capsys, content, message):
    good, bad, site = stored(tmp_path / "good", cell()), folder_with(tmp_path / "bad", content), tmp_path / "site"
    command(capsys, "report", good, "--out", site)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for words in (["diff", good, bad], ["report", good, bad, "--out", site], ["merge", bad, "--out", site]):
        status, printed = command(capsys, *words)
        assert status == 2 and message in printed and str(bad) in printed and printed.count("\n") == 1
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_sample_with_one_odd_value_is_rendered_or_refused(tmp_path, capsys):
    def places(node):
        for key, value in list(node.items() if isinstance(node, dict) else enumerate(node))[:40]:
            yield node, key
            if isinstance(value, dict | list):
                yield from places(value if isinstance(value, dict) or len(value) < 8 else [])

    random, statuses = Random(0), set()
    for _ in range(80):
        document = json.loads(SAMPLE.read_bytes())
        node, key = random.choice(list(places(document)))
        node[key] = random.choice([type(node[key])(), type(node[key])(), None, -1, "x"])
        odd = folder_with(tmp_path / "odd", document)
        statuses.add(command(capsys, "report", SAMPLE, odd, "--out", tmp_path / "site")[0])
    assert statuses == {0, 2}
