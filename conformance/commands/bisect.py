"""Find the first release in which a case's verdict differs."""

import argparse
from functools import cache
from pathlib import Path

from conformance.options import add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="CASE_DIR", help="a case folder, or OP:SEED:NUMBER")
    parser.add_argument("--good", required=True, metavar="SPEC", help="a release that passes, such as ort@1.18.0")
    parser.add_argument("--bad", required=True, metavar="SPEC", help="one that does not; it may be the older")
    add_options(parser.add_argument, "--case-timeout")


def main(options: argparse.Namespace) -> int:
    from backends.process import Backend
    from backends.releases import changes, releases_between
    from backends.specs import resolve
    from conformance.case_folders import case_folder, valid_cases
    from conformance.check.isolate import check_alone
    from generators.errors import InputError, Invalid
    from reports.text import printable

    try:
        with case_folder(options.folder) as folder:
            cases = valid_cases(folder)
    except Invalid as error:
        raise InputError(f"{options.folder} is invalid: {error}") from None
    releases = releases_between(options.good, options.bad)

    @cache
    def verdict_of(release: str) -> str | None:
        try:
            with Backend(resolve(release), options.case_timeout) as backend:
                result = check_alone(cases, backend)
        except InputError as error:
            print(printable(f"{release}: stepped over: {error}"), flush=True)
            return None
        verdict = None if result.outcome.lacks_op else result.verdict
        print(printable(": ".join(filter(None, [release, verdict or "stepped over", result.why]))), flush=True)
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
