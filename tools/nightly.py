#!/usr/bin/env python3
"""`opconform nightly` for a checkout that is not installed: it first sets up an environment within the folder."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
RUNTIMES = ("onnxruntime", "openvino")


def upgraded_python(folder: Path) -> Path:
    """An environment with the newest runtimes. All else stays pinned, so that a seed keeps its cases."""
    venv = folder / "venv"
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", str(venv)], check=True)
    pins = (CHECKOUT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    constraints = venv / "constraints.txt"
    constraints.write_text("\n".join(pin for pin in pins if not pin.startswith(RUNTIMES)), encoding="utf-8")
    install = ["install", "--quiet", "--upgrade", "--constraint", str(constraints), "--editable", str(CHECKOUT)]
    subprocess.run([str(python), "-m", "pip", *install, *RUNTIMES], check=True)
    return python


def main() -> int:
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="the other arguments are those of `opconform nightly`")
    parser.add_argument("--date", help="default: today, UTC")
    parser.add_argument("--no-upgrade", action="store_true", help="use this Python and its runtimes as they are")
    options, python = parser.parse_known_args()[0], Path(sys.executable)
    try:
        if not options.no_upgrade:
            options.folder.mkdir(parents=True, exist_ok=True)
            python = upgraded_python(options.folder.absolute())
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"nightly: cannot set up {options.folder}: {error}", file=sys.stderr)
        return 2
    # Not `-m`, which would put the working directory, with whatever backends/ it has, on the path.
    start = "import sys; from conformance.cli import main; sys.exit(main())"
    return subprocess.run([str(python), "-P", "-c", start, "nightly", *sys.argv[1:], "--no-upgrade"]).returncode


if __name__ == "__main__":
    sys.exit(main())
