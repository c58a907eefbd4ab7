"""What a run needs of pytest and pytest-xdist beyond their public interfaces. A change there stops the run."""

from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from typing import Any

import pytest

from generators.errors import InputError

# The hooks of xdist that we implement. They are optional, for a run without xdist, so pytest would ignore one that
# xdist has dropped.
_HOOKS = (
    "pytest_configure_node",
    "pytest_handlecrashitem",
    "pytest_xdist_auto_num_workers",
    "pytest_xdist_node_collection_finished",
    "pytest_xdist_setupnodes",
)
_OPTIONS = "dist", "maxschedchunk", "numprocesses", "tx"
_DEFAULT_FOLDER = "pyexecnetcache"  # the working directory of a remote worker that is given none


def unfit(problem: str) -> str:
    """The error message for a pytest or pytest-xdist that has this `problem`."""
    versions = " with ".join(f"{name} {metadata.version(name)}" for name in ("pytest", "pytest-xdist"))
    cure = "Install versions that opconform is tested with: pip install pytest==9.2.0 pytest-xdist==3.9.0"
    return f"opconform does not work under {versions}: {problem}. {cure}"


def _missing(config: pytest.Config) -> Iterator[str]:
    yield from (f"the hook {name}" for name in _HOOKS if not getattr(getattr(config.hook, name, None), "spec", None))
    yield from (f"the option {name}" for name in _OPTIONS if not hasattr(config.option, name))
    workers = import_module("xdist.workermanage")
    if not hasattr(workers, "make_reltoroot"):
        yield "the function make_reltoroot"
    if _DEFAULT_FOLDER not in (workers.NodeManager.__init__.__defaults__ or ()):
        yield f"the default folder {_DEFAULT_FOLDER}"


def check_xdist(config: pytest.Config) -> None:
    is_loaded = any(map(config.pluginmanager.hasplugin, ("xdist", "xdist.plugin")))
    if is_loaded and (missing := list(_missing(config))):
        raise InputError(unfit(f"xdist no longer has {', '.join(missing)}"))


def work_in_checkouts(config: pytest.Config, specs: Sequence[Any]) -> None:
    """Lets remote workers use their own checkout. By itself, xdist refuses any path that it has not copied over."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr("xdist.workermanage.make_reltoroot", lambda roots, args: args)
    for spec in specs:
        if spec.chdir == _DEFAULT_FOLDER:  # that folder would be empty
            spec.chdir = str(config.invocation_params.dir)
