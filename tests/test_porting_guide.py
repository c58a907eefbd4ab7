import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.support import installed
from tests.command import OPCONFORM

GUIDE = Path(__file__).parents[1] / "docs/porting.md"
PROGRAMS = {"opconform": OPCONFORM, "pytest": [sys.executable, "-B", "-P", "-m", "pytest", "--hypothesis-seed=0"]}


_, PLUGIN, ADAPTER, FROM_A_STUB = re.split(r"^## (?:A plugin|Any other|1\. )", GUIDE.read_text("utf-8"), flags=re.M)


def blocks(section):
    return re.findall(r"^```(\w+)\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("section", "runtime"), [(PLUGIN, "ort-webgpu"), (ADAPTER, "tinygrad")], ids=["plugin", "adapter"]
)
def test_ten_lines_give_a_first_verdict(section, runtime, tmp_path, monkeypatch):
    """The runtime's cached environment stands in for the line that installs it."""
    assert sum(len(text.splitlines()) for _, text in blocks(section)) <= 10
    spec = installed(runtime)
    packages = [str(folder) for folder in spec.install.folder.glob("lib/*/site-packages")] if spec.install else []
    for name, value in (spec.environment | {"PYTHONPATH": os.pathsep.join(packages)}).items():
        monkeypatch.setenv(name, value)
    follow(re.sub(r"^pip install .*\n", "", section, flags=re.M), tmp_path)


def test_the_guide_does_what_it_says(tmp_path):
    follow(FROM_A_STUB, tmp_path)


def follow(section, tmp_path):
    commands = 0
    for language, text in blocks(section):
        if language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            (tmp_path / "port.py").write_text((tmp_path / "port.py").read_text().replace(old, new))
        elif language != "sh":
            (tmp_path / text.split()[1]).write_text(text)
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            words = [str(one) for word in words for one in (sorted(tmp_path.glob(word)) if "*" in word else [word])]
            if words[0] == "fuzz":  # which would start from a random seed
                words.append("--seed=0")
            done = subprocess.run([*PROGRAMS[program], *words], cwd=tmp_path, capture_output=True, text=True)
            status, said = re.search(r"# exits (\d)(?::|, and says that)? ?(.*)", line).groups()
            assert done.returncode == int(status), line + done.stdout + done.stderr
            assert said.lower() in done.stdout.lower(), line
            commands += 1
    assert commands == section.count("# exits") > 0
