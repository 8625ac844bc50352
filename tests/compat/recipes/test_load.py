import json
import subprocess
import sys

import numpy as np
import pytest
import yaml

from tests.compat.recipes.samples import EVERY_KIND, PLAIN, VARIABLES
from tests.recipes.helpers import modifier, pruner, recipe
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.recipes import load_recipe
from torchport_compat.recipes.modifiers import Group

MARKDOWN = f"<!--\nLicence -- with dashes\n---\n-->\n\n---\n{PLAIN}---\n# Title\n\n---\nText: [a\n"
EXAMPLE = "```yaml\n- !QuantizationModifier\n```\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("r.yml", PLAIN.encode()),
        ("r.YAML", PLAIN.encode("utf-8-sig")),
        ("r.yaml", PLAIN.encode("utf-16")),
        ("r.yaml", PLAIN.replace("\n", "\r\n").encode()),
        ("r.yaml", f"# café\n---\n{PLAIN}...\n".encode("cp1252")),
        ("r.yaml", PLAIN.replace("0.001", "1e-3").encode()),
        ("r.yaml", PLAIN.replace("0.001", "'0.001'  ").encode()),
        ("r.yaml", PLAIN.replace("!", "!tensorflow_v1.").encode()),
        ("r.yaml", PLAIN.removeprefix("modifiers:\n").encode()),
        ("r.yaml", PLAIN.replace("  - !SetL", "more_modifiers_here:\n  - !SetL").encode()),
        ("r.yaml", f"no_modifiers:\n{PLAIN}".encode()),
        ("r.yaml", PLAIN.replace(" ", "\xa0").encode()),
        ("r.md", MARKDOWN.encode()),
        ("r.md", (MARKDOWN + EXAMPLE).replace("\n", "\r\n").encode("utf-8-sig")),
        ("r.md", f"+++\n{PLAIN}+++".encode()),
    ],
)
def test_every_way_of_saving_gives_the_same_recipe(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert load_recipe(tmp_path / name) == load_recipe(str(tmp_path / name)) == load_recipe(PLAIN)


def test_text_may_be_markdown_indented_or_one_line():
    indented = "".join(f"      {line}\r\n" for line in PLAIN.splitlines())
    assert load_recipe(MARKDOWN) == load_recipe(indented) == load_recipe(PLAIN)
    assert load_recipe("!EpochRangeModifier {end_epoch: 3}").end_epoch == 3


@pytest.mark.parametrize("side", ["tensorflow", "pytorch"])
def test_the_native_form_is_plain_yaml_and_reads_back_the_same(tmp_path, side):
    loaded = load_recipe(EVERY_KIND, side=side)
    loaded.save(tmp_path / "native.yaml")
    document = yaml.safe_load((tmp_path / "native.yaml").read_text("utf-8"))
    assert document == loaded.to_dict()
    assert (document["torchport_recipe"], len(document["modifiers"])) == (1, 13)
    assert load_recipe(tmp_path / "native.yaml") == load_recipe(json.dumps(document)) == loaded


@pytest.mark.parametrize(
    ("variables", "ends", "group"),
    [
        ({}, [10, 5], Group(inputs=4)),
        ({"epochs": 20}, [20, 10], Group(inputs=4)),
        ({"also": 20}, [10, 5], Group(inputs=4)),
        ({"fraction": "eval(1 / 5)", "shape": "unstructured"}, [10, 2], Group()),
        ({"mask_type": (2, 1)}, [10, 5], Group(outputs=2)),
    ],
)
def test_variables_anchors_and_overrides(variables, ends, group):
    loaded = load_recipe(VARIABLES, variables=variables)
    assert [m.end_epoch for m in loaded.modifiers] == ends
    assert loaded.pruners[0].group == group


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1 + 2 * x - -1", 8),
        ("(x + 4) // 2 + 7 % x + 1 / 4", 4.25),
        ("2 ** x", 8),
        ("max(1, min(x, 5), abs(-2)) + int(2.9) + float(1)", 6),
        ("round(2.5) + round(0.126, 2)", 2.13),
        (" 1e-3 * 1000 ", 1),
    ],
)
def test_expressions(expression, value):
    text = "x: 3\n" + recipe(modifier("EpochRange", end_epoch=f"eval({expression})"))
    assert load_recipe(text).end_epoch == pytest.approx(value)


def test_stages_have_variables_of_their_own():
    text = """
    epochs: 4
    rate: 0.1
    first:
      rate: eval(rate / 2)
      training_modifiers:
        - !SetLearningRateModifier {learning_rate: eval(rate)}
        - !EpochRangeModifier {end_epoch: eval(epochs)}
    second:
      __metadata__: {note: null}
      epochs: 6
      modifiers:
        - !SetLearningRateModifier {learning_rate: eval(rate), start_epoch: 4}
        - !EpochRangeModifier {start_epoch: 4, end_epoch: eval(epochs)}
    """
    loaded = load_recipe(text, variables={"epochs": 8})
    assert [m.learning_rate for m in loaded.modifiers[::2]] == [0.05, 0.1]
    assert [m.end_epoch for m in loaded.modifiers[1::2]] == [8, 8]
    assert load_recipe(text).end_epoch == 6


def test_a_table_of_sparsities_gives_a_pruner_for_each():
    loaded = load_recipe(recipe(pruner([], final_sparsity={0.8: ["a"], 0.9: ["b", "c"]})))
    assert [(p.final_sparsity, len(p.params)) for p in loaded.pruners] == [(0.8, 1), (0.9, 2)]


@pytest.mark.parametrize(
    ("text", "side", "reason"),
    [
        (pruner(["net/fc/kernel"]), "tensorflow", "net/fc/kernel"),
        (pruner(["re:.*kernel"], "MagnitudePruning"), "tensorflow", "kernel"),
        (pruner("__ALL__"), "tensorflow", "default"),
        (pruner(["re:.*weight"]), "pytorch", "weight"),
        (pruner(["rnn.cell.kernel"]), "pytorch", "rnn.cell.kernel"),
        (pruner("__ALL_PRUNABLE__"), "pytorch", "__ALL_PRUNABLE__"),
        (pruner("__ALL__", mask_type="block4"), "pytorch", "block4"),
        (pruner("__ALL__", "MagnitudePruning"), "pytorch", "MagnitudePruningModifier"),
        (pruner("__ALL__", "pytorch.GMPruning"), "pytorch", "tag"),
    ],
)
def test_the_side_is_inferred_and_explained(text, side, reason):
    loaded = load_recipe(text)
    assert loaded.side == side
    assert reason in loaded.side_reason


@pytest.mark.parametrize(
    ("mask_type", "side", "inputs", "outputs", "kernel"),
    [
        ("filter", "tensorflow", 1, 1, "all"),
        ("filter", "pytorch", "all", 1, "all"),
        ("[1, 4]", "tensorflow", 1, 4, 1),
        ("'(1,4)'", "pytorch", 4, 1, 1),
    ],
)
def test_the_native_form_states_what_a_mask_means(mask_type, side, inputs, outputs, kernel):
    (native,) = load_recipe(pruner(mask_type=mask_type), side=side).to_dict()["modifiers"]
    assert native["group"] == {"inputs": inputs, "outputs": outputs, "kernel": kernel}
    assert native["zeros"] == "round(n * sparsity)" + " + 1" * (side == "tensorflow")


def test_unsupported_modifiers_are_all_named_or_skipped_on_request():
    text = recipe(modifier("MovementPruning", x="eval(?)"), pruner(), "  - !LayerPruningModifier\n")
    with pytest.raises(
        ConfigError, match=r":11: LayerPruningModifier\n.*:2: MovementPruningModifier"
    ):
        load_recipe(text)
    with pytest.warns(TorchportWarning, match="LayerPruningModifier\n.*MovementPruningModifier"):
        loaded = load_recipe(text, skip_unsupported=True)
    assert loaded.modifiers == load_recipe(pruner()).modifiers
    assert loaded.to_dict()["skipped"] == ["LayerPruningModifier", "MovementPruningModifier"]


def test_pruning_past_the_end_of_training_is_warned_of():
    with pytest.warns(TorchportWarning, match="before final_sparsity is reached"):
        load_recipe(recipe(modifier("EpochRange", end_epoch=2), pruner(end_epoch=3)))


def test_public_recipes_convert(shared):
    index = json.loads((shared / "recipes/index.json").read_text())["recipes"]
    for name, facts in index.items():
        path = shared / "recipes" / name
        if name == "mobilenet-pruned_quant.md":  # published with this fault
            with pytest.raises(ConfigError, match=r"quant.md:\d+: the alias .* has no anchor"):
                load_recipe(path)
            continue
        loaded = load_recipe(path)
        assert len({modifier.where for modifier in loaded.modifiers}) == facts["modifiers"], name
        assert load_recipe(loaded.to_yaml()) == loaded


def test_showing_a_recipe_imports_no_torch(fixtures):
    script = (
        "import sys, torchport.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    path = fixtures / "recipes/channel/recipe.yaml"
    done = subprocess.run(
        [sys.executable, "-c", script, "recipe", "show", path], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_native_recipes_format_may_be_quoted():
    native = load_recipe(recipe(pruner()))
    assert load_recipe(native.to_yaml().replace("recipe: 1", "recipe: '1'")) == native
    with pytest.raises(ConfigError, match="Upgrade"):
        load_recipe(native.to_yaml().replace("recipe: 1", "recipe: '99'"))


def test_a_variable_may_be_overridden_with_a_numpy_number():
    text = "epochs: 1\n" + recipe(modifier("EpochRange", end_epoch="eval(epochs + 1)"))
    assert load_recipe(text, variables={"epochs": np.int64(5)}).end_epoch == 6
