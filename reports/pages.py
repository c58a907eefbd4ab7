"""The report's HTML: a first page, and one for each op, finding and regression. Each needs no other file to show."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape

from reports import architectures, comparisons, filters, forms, impact, plots, safety, slowness, summary, text
from reports.changes import Change
from reports.history import History
from reports.nodes import findings_of, node_rows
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
    environment.filters |= {"prose": _prose, "breakable": _breakable, "percent": text.percent, "counted": text.counted}
    environment.filters["query"] = lambda fields: urlencode({key: text.printable(one) for key, one in fields.items()})
    environment.globals |= {"STATES": summary.STATES, "FAILURES": FAILURES, "HERE": Path()}
    environment.globals |= {
        "architectures": architectures,
        "comparisons": comparisons,
        "filters": filters,
        "findings_of": findings_of,
        "forms": forms,
        "safety": safety,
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
    """The name, made safe for a file. A name that had to be changed gets a digest, so that two never collide."""
    slug = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-80:]
    return slug if slug == name else f"{slug}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def archive_of(case: str) -> str:
    return f"{DOWNLOADS}/{_slug(case.rpartition('/')[2])}.zip"


def _bug_report(out: Path, finding: Finding) -> str:
    try:
        return inside(out, f"{finding.case}/report.md").read_text(encoding="utf-8", errors="replace")
    except (ResultsError, OSError, ValueError):
        return ""


def _download(out: Path, root: str, case: str) -> str:
    """The address of a case's archive, from a page that reaches the report's folder by `root`. Empty if it has none."""
    return root + quote(archive_of(case), errors="replace") if case and (out / archive_of(case)).is_file() else ""


def _files(out: Path, case: str) -> dict[str, str]:
    """The addresses, from a page, of those files of a case that a reader may want to open."""
    names = [name for name in ("report.md", "repro.py", "model.onnx") if case and (out / case / name).is_file()]
    return {name: "../" + quote(f"{case}/{name}", errors="replace") for name in names}


def render_pages(history: History, out: Path, links: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each page's path within `out`, and its content."""
    run, sightings, regressions = history.run, history.sightings(), history.regressions
    grid = {} if run.is_comparison else summary.grid(run)  # a comparison judges a model, and no op on its own
    taken: set[str] = set()

    def page_name(stem: str) -> str:
        while stem.lower() in taken:  # some file systems ignore case
            stem += "_"
        taken.add(stem.lower())
        return f"{PAGES}/{stem}.html"

    op_pages = {op: page_name(f"op-{_slug(op)}") for op in grid}
    finding_pages = {id(one): page_name(f"finding-{_slug(one.case.rpartition('/')[2])}") for one in run.findings}
    # A regression that is one of this run's findings is explained on that finding's page.
    unexplained = [one for one in regressions if id(one.changes[0].finding) not in finding_pages and one.against]
    change_pages = {
        id(first): page_name(f"regression-{_slug(f'{first.op}-{first.backend}-{first.change}'.replace(' ', '-'))}")
        for first in (one.changes[0] for one in unexplained)
    }
    by_op: dict[str, list[Finding]] = defaultdict(list)
    for finding in run.findings:
        by_op[finding.op].append(finding)

    def change_page(root: str, change: Change) -> str:
        page = finding_pages.get(id(change.finding)) or change_pages.get(id(change))
        return root + page if page else ""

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
            change_page=partial(change_page, root),
            download=partial(_download, out, root),
            seen=lambda finding: sightings[id(finding)],
        )

    regressed = {(change.op, change.backend) for one in regressions for change in one.changes}
    faults = impact.ranked(run.findings)
    facts: dict[str, Any] = {"grid": grid, "regressions": regressions, "regressed": regressed, "by_op": by_op}
    facts |= {"nodes": node_rows(run), "faults": faults, "standings": architectures.standings(run, faults)}
    yield INDEX, render("index.html", "", links=links, **facts)
    all_changes = [change for one in regressions for change in one.changes]
    all_changes += [change for change in history.diff.changes if not change.regression]
    for op, cells in grid.items():
        changes = [change for change in all_changes if change.op == op and not change.finding]
        parts = list(dict.fromkeys(part for cell in cells for part in cell.coverage))
        answers = [(cell, safety.answer(cell, by_op[op])) for cell in cells]
        yield op_pages[op], render("op.html", "../", op=op, cells=cells, answers=answers, changes=changes, parts=parts)
    regression_of = {id(change.finding): one for one in regressions for change in one.changes}
    for finding in run.findings:
        facts = {"files": _files(out, finding.case), "report": _bug_report(out, finding)}
        page = render("finding.html", "../", finding=finding, regression=regression_of.get(id(finding)), **facts)
        yield finding_pages[id(finding)], page
    for one in unexplained:
        page = render("regression.html", "../", regression=one, files=_files(out, one.changes[0].folder))
        yield change_pages[id(one.changes[0])], page
