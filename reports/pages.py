"""The report's HTML: an index, a page per op and a page per finding. Each needs no other file to show."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape

from reports import architectures, comparisons, impact, plots, slowness, summary, text
from reports.diff_text import sections
from reports.forms import forms_of
from reports.history import History
from reports.nodes import node_rows
from reports.records import FAILURES, Finding, processor_text
from reports.side_by_side import SIDE_BY_SIDE, overview
from reports.store import ResultsError, inside
from reports.terminal import lacks_text, stated_limits

INDEX = "index.html"
PAGES = "pages"
DOWNLOADS = "downloads"
_MOST_IN_WORDS = 3  # backends; with more, a table has room only for signs and numbers


def _shown(value: Any) -> Any:
    return text.printable(value) if type(value) is str and not value.isprintable() else value


def _prose(words: str) -> Markup:
    """Text, with its `names` set as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text.printable(words)))))


def _breakable(name: str) -> Markup:
    """An op's name, which a narrow column may break between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[a-z])(?=[A-Z])", text.printable(name)))


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def _facts_of(
    backend: str, family: str, states: Iterable[str], findings: Sequence[Finding], models: Iterable[str]
) -> str:
    """What a row is filtered and sorted by."""
    verdicts = (word for one in findings for word in (one.verdict, "known" if one.known else "new"))
    facts = {
        "op": [one.op for one in findings[:1]],
        "backend": [backend],
        "family": [family],
        "verdict": [*states, *verdicts],
        "severity": list(map(impact.severity, findings)),
        "architecture": [*models, *(name for one in findings for name in one.architectures)],
    }
    return json.dumps({key: [text.printable(one) for one in dict.fromkeys(values)] for key, values in facts.items()})


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"prose": _prose, "breakable": _breakable, "percent": _percent, "counted": text.counted}
    environment.filters["query"] = lambda fields: urlencode({key: text.printable(one) for key, one in fields.items()})
    environment.globals["facts_of"] = _facts_of
    environment.globals |= {"STATES": summary.STATES, "FAILURES": FAILURES, "HERE": Path()}
    environment.globals |= {
        "architectures": architectures,
        "comparisons": comparisons,
        "forms_of": forms_of,
        "lacks_text": lacks_text,
        "overview": overview,
        "impact": impact,
        "plots": plots,
        "slowness": slowness,
        "stated_limits": stated_limits,
        "summary": summary,
        "text": text,
        "processor_text": processor_text,
    }
    return environment


def _slug(name: str) -> str:
    """Safe as a file name. One that had to be changed gets a digest, so that two never meet."""
    slug = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-80:]
    return slug if slug == name else f"{slug}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def archive_of(case: str) -> str:
    return f"{DOWNLOADS}/{_slug(case.rpartition('/')[2])}.zip"


def _bug_report(out: Path, finding: Finding) -> str:
    try:
        return inside(out, f"{finding.case}/report.md").read_text(encoding="utf-8", errors="replace")
    except (ResultsError, OSError, ValueError):
        return ""


def render_pages(history: History, out: Path, links: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each page's path within `out`, and its content."""
    run, grid, sightings = history.run, summary.grid(history.run), history.sightings()
    taken: set[str] = set()

    def page_name(stem: str) -> str:
        while stem.lower() in taken:  # some file systems ignore case
            stem += "_"
        taken.add(stem.lower())
        return f"{PAGES}/{stem}.html"

    op_pages = {op: page_name(f"op-{_slug(op)}") for op in grid}
    finding_pages = {id(one): page_name(f"finding-{_slug(one.case.rpartition('/')[2])}") for one in run.findings}
    by_op: dict[str, list[Finding]] = {op: [] for op in grid}
    for finding in sorted(run.findings, key=lambda finding: bool(finding.known)):
        by_op[finding.op].append(finding)

    def render(template: str, root: str, **facts: Any) -> str:
        page = _environment().get_template(template)
        return page.render(
            facts,
            history=history,
            run=run,
            root=root,
            is_wide=len(run.backends) > _MOST_IN_WORDS,
            is_side_by_side=bool(run.settings.get(SIDE_BY_SIDE)),
            op_page=lambda op: root + op_pages[op] if op in op_pages else "",
            finding_page=lambda finding: root + finding_pages[id(finding)],
            seen=lambda finding: sightings[id(finding)],
        )

    changed = {(change.op, change.backend) for change in history.diff.regressions}
    faults = impact.ranked(run.findings)
    findings = [finding for fault in faults for finding in fault.findings]
    facts: dict[str, Any] = {"grid": grid, "sections": sections(history.diff), "regressed": changed, "by_op": by_op}
    facts |= {"nodes": node_rows(run), "faults": faults, "standings": architectures.standings(run, faults)}
    yield INDEX, render("index.html", "", findings=findings, links=links, **facts)
    for op, cells in grid.items():
        changes = [change for change in history.diff.changes if change.op == op and not change.finding]
        parts = list(dict.fromkeys(part for cell in cells for part in cell.coverage))
        page = render("op.html", "../", op=op, cells=cells, findings=by_op[op], changes=changes, parts=parts)
        yield op_pages[op], page
    for finding in run.findings:
        names = [name for name in ("report.md", "repro.py", "model.onnx") if (out / finding.case / name).is_file()]
        files = {name: "../" + quote(f"{finding.case}/{name}", errors="replace") for name in names}
        archive = archive_of(finding.case)
        download = "../" + quote(archive, errors="replace") if files and (out / archive).is_file() else ""
        page = render(
            "finding.html", "../", finding=finding, files=files, download=download, report=_bug_report(out, finding)
        )
        yield finding_pages[id(finding)], page
