"""The pytest plugin behind `pytest conformance`, loaded with `-p conformance.plugin`.

It does nothing unless the conformance suite is among the places to collect, and imports little until then.
"""

import argparse
import os
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest

from conformance.options import DEFAULT_BACKENDS, OPTIONS, RunOptions, add_options
from generators.errors import InputError

SUITE = Path(__file__).resolve().with_name("test_ops.py")


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds the run options, except `--strict`: pytest has an option of that name, which serves as ours too."""
    add_options(parser.getgroup("opconform").addoption, *(name for name in OPTIONS if name != "--strict"))
    parser.addoption("--fuzz-until", type=float, help=argparse.SUPPRESS)


def _collects_suite(config: pytest.Config) -> bool:
    places = ((config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args)
    return any(SUITE.is_relative_to(place) for place in places)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    """Limits `-n auto` to the number of selected items, since a worker takes seconds to start."""
    cores = yield
    ops = config.option.op
    if not ops or any(set(op) & set("*?[") for op in ops) or not _collects_suite(config):
        return cores
    cells = len(ops) * len(config.option.backend or config.option.default_backend or DEFAULT_BACKENDS)
    return min(cores, cells) if cells > 1 else 0


def _empty_junit_report(config: pytest.Config) -> None:
    """Empties the `--junitxml` file. pytest writes it only at the end, so a kill would leave the last run's report."""
    if (name := getattr(config.option, "xmlpath", None)) and (path := Path(name).expanduser()).is_file():
        with suppress(OSError):  # pytest will say so
            path.write_bytes(b"")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help or not _collects_suite(config):
        return
    # The oracle's matrices are small, and each core has a judging process of its own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from conformance.output_folder import OutputFolder
    from reports.store import ResultsError

    out = None
    try:
        # Before the slow imports and the backends' start, since the run may be killed during those.
        if not hasattr(config, "workerinput") and not config.option.collectonly:
            out = OutputFolder(Path(config.option.out))
            config.add_cleanup(out.close)
            _empty_junit_report(config)
        import msgspec

        from conformance.run.job import Job
        from conformance.run.pytest_hooks import Judging, Recording
        from conformance.run.xdist_internals import check_xdist
        from reports.records import Lack

        check_xdist(config)
        if hasattr(config, "workerinput"):  # a worker on another platform could have other default backends
            config.option.backend = config.workerinput["opconform_backends"]
        job = Job(RunOptions.of(config.option))
        config.add_cleanup(job.close)
        if hasattr(config, "workerinput"):
            job.lacks = msgspec.json.decode(config.workerinput["opconform_lacks"], type=dict[str, list[Lack]])
        config.pluginmanager.register(Judging(job))
        if out:
            config.pluginmanager.register(Recording(config, job, out))
    except (InputError, ResultsError) as error:
        if out:
            out.give_back()
        pytest.exit(str(error), returncode=2)
