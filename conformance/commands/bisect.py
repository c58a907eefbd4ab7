"""Find the first release of a runtime in which a case or a model gets another verdict.

  opconform bisect model.onnx --good ort-default@1.26.0 --bad ort-default

It steps over releases that do not install or lack the op, and names those that could hide the change.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.options import MODEL_SECONDS, RunOptions, add_model_options

if TYPE_CHECKING:
    from backends.kinds import BackendSpec

# Gives a release's verdict, or None if it cannot tell, and the reason.
Judge = Callable[["BackendSpec"], tuple[str | None, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        metavar="CASE",
        help="a case's folder, archive or name (such as Gelu:0:17), or a model's file",
    )
    parser.add_argument("--good", required=True, metavar="SPEC", help="a release that passes, such as ort@1.18.0")
    parser.add_argument("--bad", required=True, metavar="SPEC", help="a release that fails, which may be the older one")
    add_model_options(parser.add_argument, timeout=None)


@contextmanager
def _of_a_case(options: argparse.Namespace) -> Iterator[Judge]:
    from backends.process import Backend
    from conformance.case_folders import case_folder, valid_cases
    from conformance.check.isolate import check_alone
    from generators.errors import InputError, Invalid

    if options.inputs or options.dim:
        raise InputError("--inputs and --dim are for a model's file; a case has its own inputs")
    try:
        with case_folder(options.folder) as folder:
            cases = valid_cases(folder)
    except Invalid as error:
        raise InputError(f"{options.folder} is invalid: {error}") from None

    def judge(spec: "BackendSpec") -> tuple[str | None, str]:
        with Backend(spec, options.case_timeout or RunOptions.case_timeout) as backend:
            result = check_alone(cases, backend)
        return None if result.outcome.lacks_op else result.verdict, result.why

    yield judge


@contextmanager
def _of_a_model(options: argparse.Namespace) -> Iterator[Judge]:
    from backends.process import Backend
    from conformance.compare.comparer import compared
    from conformance.compare.examination import Examination
    from conformance.compare.run import baseline_of, inputs_of, with_room
    from conformance.models.progress import Progress
    from reports.comparisons import measures

    path, timeout = options.folder, options.case_timeout or MODEL_SECONDS
    with Progress() as progress, baseline_of(path, inputs_of(path, options), (), progress) as baseline:

        def judge(spec: "BackendSpec") -> tuple[str | None, str]:
            with Backend(with_room(spec, baseline), timeout) as backend:
                result = compared(Examination(path, baseline, backend, [], progress))
            causes = [f"{node.name}: {node.cause}" for node in result.nodes] or result.notes
            return result.verdict, "; ".join([measures(result), *causes[:1]])

        yield judge


def main(options: argparse.Namespace) -> int:
    is_a_model = options.folder.is_file() and options.folder.suffix.lower() != ".zip"
    with (_of_a_model if is_a_model else _of_a_case)(options) as judge:
        return _bisect(options, judge)


def _bisect(options: argparse.Namespace, judge: Judge) -> int:
    from backends.releases import changes, releases_between
    from backends.specs import resolve
    from generators.errors import InputError
    from reports.text import printable

    releases = releases_between(options.good, options.bad)

    @cache
    def verdict_of(release: str) -> str | None:
        try:
            verdict, why = judge(resolve(release))
        except InputError as error:
            verdict, why = None, str(error)
        print(printable(": ".join(filter(None, [release, verdict or "stepped over", why]))), flush=True)
        return verdict

    found = list(changes(releases, verdict_of))
    if not found:
        verdict = next(filter(None, map(verdict_of, releases)), None)
        seen = f"the verdict is {verdict} at both ends" if verdict else "no release can run the case"
        raise InputError(f"nothing to find between {releases[0]} and {releases[-1]}: {seen}")
    for number, (before, after) in enumerate(found):
        heading = "It differs again in" if number else "The first release that differs is"
        print(f"{heading} {after}: {verdict_of(after)}, after {verdict_of(before)} in {before}.")
        if untried := releases[releases.index(before) + 1 : releases.index(after)]:
            print(f"  The change may also be in {', '.join(untried)}, which could not tell.")
    return 0
