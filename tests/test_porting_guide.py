import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.command import OPCONFORM

GUIDE = Path(__file__).parents[1] / "docs/porting.md"
PROGRAMS = {"opconform": OPCONFORM, "pytest": [sys.executable, "-B", "-P", "-m", "pytest"]}


def test_the_guide_does_what_it_says(tmp_path):
    commands = 0
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", GUIDE.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        if language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            (tmp_path / "port.py").write_text((tmp_path / "port.py").read_text().replace(old, new))
        elif language != "sh":
            (tmp_path / text.split()[1]).write_text(text)
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            words = [str(one) for word in words for one in (sorted(tmp_path.glob(word)) if "*" in word else [word])]
            done = subprocess.run([*PROGRAMS[program], *words], cwd=tmp_path, capture_output=True, text=True)
            status, said = re.search(r"# exits (\d)(?::|, and says that)? ?(.*)", line).groups()
            assert done.returncode == int(status), line + done.stdout + done.stderr
            assert said.lower() in done.stdout.lower(), line
            commands += 1
    assert commands == GUIDE.read_text("utf-8").count("# exits") > 0
