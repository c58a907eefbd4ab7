"""Writes a fault up as a finding, with what the other backends say of its case."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from backends.process import Backend
from conformance.causes import Cause, without_particulars
from conformance.comparison import compare_output
from conformance.describing import describe_node, describe_worst
from conformance.dossier import plain_case
from conformance.judge import Judge, Judgement
from reports.records import Finding


def _symptom(cause: Cause) -> dict[str, Any]:
    if cause.kind == "diagnosis":
        return {"diagnosis": cause.text}
    if cause.outputs:
        return {cause.kind: list(cause.outputs)}
    return {cause.kind: without_particulars(cause.text) if cause.kind == "error" else True, "stage": cause.stage}


def _agree(first: Judgement, second: Judgement) -> bool:
    """Whether two backends' outputs lie within twice the allowance of each other."""
    if first.attempt is None or second.attempt is None or first.case is not second.case:
        return False
    for mine, theirs in zip(first.attempt.outputs, second.attempt.outputs):
        if mine.got is None or theirs.got is None or mine.got.dtype != theirs.got.dtype:
            return False
        expected = replace(mine.expected, dtype=mine.got.dtype, value=mine.got, allowance=None, open=None)
        if mine.uses is not None and mine.got.dtype.kind not in "Oc":
            expected = replace(expected, open=mine.expected.open)
            if mine.expected.allowance is not None:
                expected = replace(expected, value=mine.got.astype(float), allowance=2 * mine.expected.allowance)
        if compare_output(expected, theirs.got).fault:
            return False
    return True


def _second_opinion(judgement: Judgement, backend: Backend) -> Judgement:
    judge = Judge(judgement.case.op, backend)
    was_fresh = backend.fresh
    opinion = judge.examine(judgement.cases)
    if opinion.verdict == "crash" and not was_fresh:
        return judge.examine(judgement.cases)
    return opinion


def _folder(judgement: Judgement, cause: Cause, backend: Backend) -> str:
    """Named after its content, so that a later run into the same folder leaves no case half overwritten."""
    digest = hashlib.sha256(f"{backend.spec.name} {cause.key}".encode())
    for content in plain_case(judgement).values():
        digest.update(content)
    backend_name = re.sub(r"[^\w@-]+", "_", backend.spec.name.removesuffix(".py"), flags=re.ASCII)[-40:].strip("_")
    return f"cases/{judgement.case.op}-{backend_name}-{digest.hexdigest()[:8]}"


def write_up(judgement: Judgement, cause: Cause, backend: Backend, others: Sequence[Backend]) -> Finding:
    opinions = {other.spec.name: _second_opinion(judgement, other) for other in others}
    with_outputs = [opinion for opinion in opinions.values() if opinion.attempt]
    return Finding(
        op=judgement.case.op,
        backend=backend.spec.name,
        verdict=judgement.verdict,
        cause=str(cause),
        known=None,
        case=_folder(judgement, cause, backend),
        symptom=_symptom(cause),
        node=describe_node(judgement.case),
        worst=describe_worst(judgement.attempt) if judgement.attempt else "",
        others={name: _said(opinion) for name, opinion in opinions.items()},
        oracle_suspect=bool(with_outputs)
        and all(opinion.verdict == "mismatch" and _agree(judgement, opinion) for opinion in with_outputs),
    )


def _said(opinion: Judgement) -> str:
    if opinion.verdict == "mismatch":
        return f"mismatch ({', '.join(map(str, opinion.causes))})"
    return "pass (loose)" if opinion.loose else opinion.verdict
