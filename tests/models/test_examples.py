import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_base_model_example_learns(tmp_path, capsys):
    runpy.run_path(EXAMPLES / "base_model_digits.py")["main"](tmp_path)
    assert float(re.search(r"accuracy (\d\.\d+)", capsys.readouterr().out)[1]) > 0.85


def test_the_model_example_learns(capsys):
    runpy.run_path(EXAMPLES / "model_digits.py")["main"]()
    assert float(re.search(r"val_digit_acc .* -> (.*)", capsys.readouterr().out)[1]) > 0.8
