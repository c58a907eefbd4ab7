"""List the backends with their versions, or install optional ones.

  opconform backends
  opconform backends --install ort-wasm

For a backend that cannot run, the list says what is missing. Listing downloads nothing.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--install", nargs="+", metavar="SPEC", help="download these into the cache, and check that they start"
    )


def _state(name: str) -> str:
    """The backend's version, or what it lacks. This downloads nothing."""
    from backends.process import version_of
    from backends.specs import resolve
    from generators.errors import InputError

    try:
        spec = resolve(name)
        if spec.no_wheel:
            return spec.no_wheel
        if spec.install and not spec.install.done and not spec.optional:
            return f"installs on first use, or now with: opconform backends --install {name}"
        return version_of(spec) or "ready"
    except InputError as error:
        return str(error).removeprefix(f"backend {name}: ")


def main(options: argparse.Namespace) -> int:
    from concurrent.futures import ThreadPoolExecutor

    from backends.kinds import KINDS
    from backends.process import version_of
    from backends.specs import configured, resolve
    from reports.text import printable

    for spec in [resolve(name) for name in options.install or ()]:
        if spec.install:
            spec.install.ensure()
        print(spec.name, version_of(resolve(spec.name)) or "ready", flush=True)  # anew, now that its files are there
    if not options.install:
        names = list(dict.fromkeys([*KINDS, *configured()]))
        with ThreadPoolExecutor(4) as pool:
            for name, state in zip(names, pool.map(_state, names)):
                print(printable(f"{name:<{max(map(len, names))}}  {state}"), flush=True)
    return 0
