import json

import numpy as np
import pytest

from tests.compat.checkpoint.samples import RECORDED, copy_of, write_bundle

RUN = RECORDED / "training_state"


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_table(cli):
    status, out, err = cli("inspect", RUN)
    assert (status, err) == (0, "")
    assert {
        "format: bundle, step: 10",
        "fc/mask [2, 2] float32 mask",
        "global_step [] int64 counter",
        "w [2] float32 weight",
        "w/ExponentialMovingAverage [2] float32 moving average",
        "w/Momentum [2] float32 optimizer slot (momentum)",
        "weight 3 tensors 9 values 36 B",
        "total 8 tensors 19 values 80 B",
    } <= set(rows(out))


@pytest.mark.parametrize(
    ("text", "names"),
    [("stray", ["stray"]), ("fc/*s", ["fc/weights"]), ("([", []), ("Mom", ["w/Momentum"])],
)
def test_the_filter(cli, text, names):
    listing = json.loads(cli("inspect", RUN, "--json", "--filter", text)[1])
    assert [tensor["name"] for tensor in listing["tensors"]] == names
    assert listing["totals"]["total"]["tensors"] == len(names)
    assert f"{len(names)} of 8 tensors match" in cli("inspect", RUN, "--filter", text)[1]


def test_statistics_are_numpys_and_the_json_is_strict(cli, tmp_path):
    values = np.random.default_rng(0).normal(3, 2, 300_000)
    odd, huge = [0, np.nan, np.inf, 4], [1e308, -1e308]
    write_bundle(tmp_path / "model", {"w_10": values, "w_2": odd, "x": huge, "y": [np.nan]})
    out = cli("inspect", tmp_path, "--stats", "--json")[1]
    stats = [tensor["stats"] for tensor in json.loads(out, parse_constant=pytest.fail)["tensors"]]
    assert stats[0] == {"min": 0, "max": 4, "mean": 2, "std": 2, "zeros": 1, "non_finite": 2}
    expected = [values.min(), values.max(), values.mean(), values.std(), 0, 0]
    assert list(stats[1].values()) == pytest.approx(expected)
    assert (stats[2]["std"], stats[3]["mean"]) == (1e308, None)
    assert "w_2 [4] float64 weight 0 4 2 2 25.0% 2" in rows(cli("inspect", tmp_path, "--stats")[1])


@pytest.mark.parametrize("name", ["types_v1", "types_v2", "variant", "keras3_bfloat16"])
def test_statistics_of_every_type(cli, name):
    assert cli("inspect", RECORDED / name, "--stats")[::2] == (0, "")


def test_names_stay_text(cli, tmp_path):
    write_bundle(tmp_path / "model", {"[red]{0}\x1b[2J\n": 1.0})
    assert r"[red]{0}\x1b[2J\n" in cli("inspect", tmp_path)[1]


def test_a_missing_shard_is_listed_and_fails(cli, tmp_path):
    folder = copy_of("grid", tmp_path)
    (folder / "model.data-00000-of-00001").unlink()
    status, out, err = cli("inspect", folder)
    assert status == 1
    assert "grid [4, 6] float32 weight" in rows(out)
    assert "model.data-00000-of-00001: the file is missing" in err
