import pytest
import yaml

from tests.recipes.helpers import modifier, pruner, recipe
from tests.recipes.recorded import LAST_STEP, Follow, Run, batches
from torchport.recipes import load_recipe

PORT = "tests.recipes.recorded:Port"
TEXT = "epochs: 4\n" + recipe(
    modifier("EpochRange", end_epoch="eval(epochs)"),
    modifier("LearningRate", lr_class="ExponentialLR", lr_kwargs={"gamma": 0.5}, init_lr=0.1),
    pruner("['[red]a.weight']", start_epoch=1),
    pruner("[b.weight]", start_epoch=1),
    modifier("ConstantPruning", params="[c.weight]"),
)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "recipe.yaml").write_text(TEXT)
    return tmp_path / "recipe.yaml"


def test_convert_writes_the_native_form_and_says_which_side(cli, source, tmp_path):
    status, out, err = cli("recipe", "convert", source, "-o", tmp_path / "new/native.yaml")
    assert (status, err) == (0, "")
    assert "5 modifiers, for SparseML's PyTorch side (it names" in out
    assert load_recipe(tmp_path / "new/native.yaml") == load_recipe(source)


def test_convert_without_an_output_prints_only_yaml(cli, source):
    status, out, err = cli(
        "recipe", "convert", source, "--set", "epochs=1e1", "--side", "tensorflow"
    )
    document = yaml.safe_load(out)
    assert (status, document["side"], document["modifiers"][0]["end_epoch"]) == (
        0,
        "tensorflow",
        10,
    )
    assert "TensorFlow side" in err


def test_convert_replaces_a_file_only_when_forced_and_never_its_source(cli, source, tmp_path):
    (tmp_path / "old.yaml").write_text("old")
    assert "--force" in cli("recipe", "convert", source, "-o", tmp_path / "old.yaml")[2]
    assert cli("recipe", "convert", source, "-o", tmp_path / "old.yaml", "--force")[0] == 0
    assert "recipe itself" in cli("recipe", "convert", source, "-o", source, "--force")[2]
    assert source.read_text() == TEXT


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        (modifier("MovementPruning"), [], "--skip-unsupported"),
        ("    colour: red\n", [], "recipe.yaml:25: ConstantPruningModifier has no key"),
        ("", ["--set", "epochs"], "NAME=VALUE"),
        ("", ["--checkpoint", "run"], "need --model"),
        ("", ["--model", PORT], "'b.weight' matches no parameter"),
    ],
)
def test_a_fault_gives_one_message_and_no_output(cli, source, tmp_path, extra, options, message):
    source.write_text(TEXT + extra)
    status, out, err = cli("recipe", "convert", source, "-o", tmp_path / "out.yaml", *options)
    assert (status, out, err.count("error:")) == (1, "", 1)
    assert message in err
    assert list(tmp_path.iterdir()) == [source]


def test_skipping_says_what_was_left_out(cli, source):
    source.write_text(TEXT + modifier("MovementPruning"))
    status, out, err = cli("recipe", "convert", source, "--skip-unsupported")
    assert (status, yaml.safe_load(out)["skipped"]) == (0, ["MovementPruningModifier"])
    assert "warning: Left out" in err


def test_model_turns_variables_into_parameters_and_keeps_the_masks(cli, fixtures, tmp_path):
    run, moved = Run(fixtures, "block_4x1", tmp_path), tmp_path / "moved.yaml"
    moved.write_text(run.recipe.read_text())
    assert "--checkpoint" in cli("recipe", "convert", moved, "--model", PORT)[2]
    named = cli("recipe", "convert", moved, "--model", PORT, "--checkpoint", run.folder)[1]
    assert named == cli("recipe", "convert", run.recipe, "--model", PORT)[1]
    assert yaml.safe_load(named)["modifiers"][1]["params"] == ["second.weight", "hidden.weight"]
    follow = Follow(run)
    run.estimator(recipe_path=named).train(batches, max_steps=LAST_STEP, hooks=[follow])
    assert follow.losses[-1] == pytest.approx(run.losses[-1], rel=1e-4)


def test_show_prints_the_rate_and_the_sparsity_over_time(cli, source):
    status, out, _ = cli("recipe", "show", source, "--steps-per-epoch", 10)
    assert status == 0
    assert out.splitlines()[3:] == [
        "epoch  step  learning rate  sparsity",
        "    0     0            0.1      0.0%",
        "    1    10           0.05     10.0%",
        "    2    20          0.025     66.9%",
        "    3    30         0.0125     75.0%",
        "    4    40        0.00625     75.0%",
        "",
        "sparsity: [red]a.weight, b.weight",
        "zeros held from epoch 0: c.weight",
    ]


def test_a_long_recipe_is_shown_in_a_screenful(cli, source):
    assert len(cli("recipe", "show", source, "--set", "epochs=1e9")[1].splitlines()) < 50


def test_plot(cli, source, tmp_path):
    assert cli("recipe", "show", source, "--plot", tmp_path / "plot.svg")[0] == 0
    assert "sparsity" in (tmp_path / "plot.svg").read_text()
    assert "image format" in cli("recipe", "show", source, "--plot", tmp_path / "plot.txt")[2]
    assert not (tmp_path / "plot.txt").exists()
