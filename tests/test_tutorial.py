"""The tutorial's commands run in order and print what it shows, and the README's source is real."""

import re
import shlex
import sys
from pathlib import Path

import torchport
from torchport.demo import copy_run

ROOT = Path(__file__).parents[1]
MEASURED = re.compile(r"\d\.\de[-+]\d\d|(?<=loss 0\.)\d+")  # these vary with the processor


def blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def assert_shows(shown, real):
    """A line of three dots stands for any lines."""
    parts = re.split(r"^ *\.\.\.\n", MEASURED.sub("#", shown), flags=re.MULTILINE)
    assert re.fullmatch(".*".join(map(re.escape, parts)), MEASURED.sub("#", real), re.DOTALL), real


def test_the_tutorial_runs_as_shown(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, search_path = {}, sys.path.copy()
    for language, block in blocks("docs/tutorial.md"):
        if file := re.match(r"# (\w+\.\w+)\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(block, namespace)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                program, *arguments = shlex.split(command)
                if program == "cd":
                    monkeypatch.chdir(*arguments)
                    continue
                status, out, err = cli(*arguments)
                sys.path[:] = search_path  # as if each command had its own process
                for name in ("inputs", "model", "training"):
                    sys.modules.pop(name, None)
                assert (program, status, "warning" in err) == ("torchport", 0, False), err
                assert_shows(shown, out)
    assert namespace["accuracy"] > 0.9
    assert Path("losses.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_shows_the_source_that_is_written(tmp_path):
    torchport.translate(copy_run(tmp_path / "tf_run"), tmp_path / "port", check=False)
    (shown,) = [block for language, block in blocks("README.md") if language == "py"]
    assert_shows(f"...\n{shown}...\n", (tmp_path / "port/model.py").read_text(encoding="utf-8"))
