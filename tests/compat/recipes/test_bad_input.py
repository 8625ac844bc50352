import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compat.recipes.samples import EVERY_KIND, PLAIN, VARIABLES
from tests.recipes.helpers import modifier, pruner, recipe
from torchport.recipes import Schedule, timeline
from torchport_compat.errors import ConfigError
from torchport_compat.recipes import load_recipe


def evaluating(expression):
    return "x: 3\nnames: [a]\n" + recipe(modifier("EpochRange", end_epoch=f'"eval({expression})"'))


def doubling(form):
    rows = (f"v{n + 1}: " + form.format(n=n, m=n + 1) for n in range(40))
    return "v0: &v0 [a]\n" + "\n".join(rows) + "\n"


def stepping(**keys):
    return recipe(modifier("LearningRate", **{"lr_class": "StepLR", "init_lr": 0.1} | keys))


NATIVE = "torchport_recipe: 1\nmodifiers:\n- type: epoch_range\n  end_epoch: 1\n"
UNTAGGED = "stage:\n  our_modifiers:\n    SparseGPTModifier: {}\n    QuantizationModifier: {}\n"
CASES = [
    (recipe(pruner(final_sparsty=1)), 9, "no key 'final_sparsty'. Did you mean 'final_sparsity'"),
    (recipe(modifier("SetLearningRate", start_epoch=0)), 2, "lacks learning_rate"),
    (recipe(pruner(final_sparsity=80)), 5, "final_sparsity must be between 0 and 1, not 80"),
    (recipe(pruner(init_sparsity=".nan")), 4, "init_sparsity must be between"),
    (recipe(pruner(init_sparsity=True)), 4, "init_sparsity must be between"),
    (recipe(pruner(end_epoch=".inf")), 7, "end_epoch must be"),
    (PLAIN.replace("10.0", ""), 4, "end_epoch must be 0 or more, or -1, not None"),
    (recipe(pruner(end_epoch=-1)), 2, "end_epoch must be 0 or more"),
    (recipe(pruner(start_epoch=5)), 2, "end_epoch (3) is before start_epoch (5)"),
    (recipe(pruner(inter_func="cubical")), 9, "inter_func must be 'linear' or 'cubic'"),
    (recipe(pruner(mask_type="2:4:8")), 9, "not '2:4:8'"),
    (recipe(pruner(mask_type=[0, 4])), 9, "mask_type must be unstructured"),
    (recipe(pruner(["a/kernel"], mask_type="block4")), 9, "on the tensorflow side"),
    (recipe(pruner(phased=True)), 9, "phased must be false"),
    (recipe(pruner([3])), 3, "params must be"),
    (recipe(pruner(["re:("])), 3, "not a valid regular expression"),
    (recipe(pruner(["a"], final_sparsity={0.5: ["b"]})), 5, "leave `params` empty"),
    (recipe(pruner([], final_sparsity={5: ["b"]})), 5, "a sparsity must be between"),
    (recipe(pruner(), pruner(start_epoch=2)), 9, "overlaps the one at"),
    (recipe(modifier("ConstantPruning", params="[fc.weight]"), pruner()), 4, "overlaps"),
    (recipe(modifier("SetLearningRate", learning_rate=0)), 3, "above 0 and at most 1"),
    (recipe(modifier("SetLearningRate", learning_rate=1.5)), 3, "above 0 and at most 1"),
    (stepping(lr_kwargs={"gamma": 0.5}), 5, "lacks step_size"),
    (stepping(lr_kwargs={"gamma": 0.5, "step_size": 0}), 5, "step_size must be"),
    (stepping(lr_kwargs=3), 5, "lr_kwargs must be keys and values"),
    (stepping(lr_class="MultiStepLR", lr_kwargs={"gamma": 1, "milestones": [0]}), 2, "absolute"),
    (recipe(modifier("GMPrunning")), 2, "Did you mean GMPruningModifier?"),
    (PLAIN + "    learning_rate: 0.1\n", 7, "given twice"),
    (PLAIN + "  - learning_rate: 0.1\n", 7, "may hold only modifiers"),
    (UNTAGGED, 3, "not support SparseGPTModifier, QuantizationModifier in SparseML's later format"),
    (PLAIN.replace("modifiers", "steps"), 1, "under a key that contains `modifiers`"),
    (PLAIN.replace("    end", "\tend"), 4, "Correct the YAML"),
    (PLAIN.replace("10.0", "*epochs"), 4, "alias *epochs has no anchor"),
    (PLAIN.replace("10.0", "!!python/object/apply:os.getcwd []"), 4, "is not allowed"),
    (PLAIN.replace("10.0", "2020-13-45"), 4, "not a valid YAML value"),
    (f"---\nepochs: 3\n---\n# Title\n{PLAIN}", 6, "Modifiers belong in the front matter"),
    (f"---\nepochs: 3\n---\n```\n{PLAIN}```\n", 6, "below the front matter"),
    (f"---\n{PLAIN}---\n{PLAIN}", 10, "below the front matter"),
    ("epochs: 3\n", 1, "there are no modifiers"),
    ("just some words\n", 1, "there are no modifiers"),
    (evaluating("y + 1"), 5, "there is no variable 'y'"),
    (evaluating("__import__('os').getcwd()"), 5, "is not allowed"),
    (evaluating("x.real"), 5, "is not allowed"),
    (evaluating("[0] * 10"), 5, "is not allowed"),
    (evaluating("names * 10"), 5, "is not a number"),
    (evaluating("1 / 0"), 5, "division by zero"),
    (evaluating("(-1) ** 0.5"), 5, "domain"),
    (evaluating("9 ** 9 ** 9 ** 9"), 5, "over the limit"),
    (evaluating("1 +"), 5, "not a valid expression"),
    (evaluating("-" * 5000 + "1"), 5, "over the limit of 500 characters"),
    ("a: eval(b)\nb: eval(a)\n" + PLAIN, 1, "cycle"),
    ("".join(f"v{n}: eval(v{n + 1})\n" for n in range(2000)) + PLAIN, 1, "nested too deeply"),
    ("a: " + "[" * 100 + "]" * 100 + "\n", 1, "nesting is over the limit"),
    (doubling("&v{m} [*v{n}, *v{n}]") + PLAIN, 18, "expands past the limit"),
    (doubling("[eval(v{n}), eval(v{n})]") + recipe(pruner("eval(v40)")), 44, "params must be"),
    (doubling("{{a: eval(v{n}), b: eval(v{n})}}") + evaluating("v40 + 1"), 46, "not a number"),
    (NATIVE.replace("recipe: 1", "recipe: 99"), 1, "Upgrade torchport"),
    (NATIVE + "  colour: red\n", 5, "no key 'colour'"),
    (NATIVE.replace("epoch_range", "range"), 3, "type must be"),
    (NATIVE + "modifers: []\n", 5, "Did you mean 'modifiers'"),
]


@pytest.mark.parametrize(("text", "line", "message"), CASES, ids=[case[2] for case in CASES])
def test_a_fault_is_reported_with_its_file_and_line(tmp_path, text, line, message):
    path = tmp_path / "recipe.yaml"
    path.write_text(text)
    with pytest.raises(
        ConfigError, match=re.escape(f"{path}:{line}: ") + ".*" + re.escape(message)
    ):
        load_recipe(path)


def test_lines_in_markdown_count_from_the_top_of_the_file(tmp_path):
    (tmp_path / "r.md").write_text(f"<!--\nlicence\n-->\n---\n{PLAIN.replace('10.0', 'ten')}---\n")
    with pytest.raises(ConfigError, match=r"r\.md:8: end_epoch must be"):
        load_recipe(tmp_path / "r.md")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("r.md", PLAIN.encode(), "Modifiers belong in the front matter"),
        ("r.yaml", b"", "it is empty"),
        ("r.yaml", b"\0\1\2", "not a text file"),
        ("r.yaml", b"#" * 2**21, "over the limit"),
    ],
    ids=["no front matter", "empty", "binary", "huge"],
)
def test_files_that_are_no_recipe(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        load_recipe(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere.yaml", {}, "Cannot read nowhere.yaml"),
        ("zoo:cv/classification", {}, "SparseZoo stub"),
        (3, {}, "not int"),
        (VARIABLES, {"variables": {"epoch": 1}}, "no variable 'epoch' to override. Did you mean"),
        (PLAIN, {"side": "tf"}, "side must be"),
        (NATIVE, {"side": "tensorflow"}, "already converted"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(ConfigError, match=message):
        load_recipe(source, **options)


ODD_VALUES = [
    "",
    "[]",
    "{}",
    "[[1]]",
    "{a: 1}",
    "-1",
    "0",
    "1e9",
    "x",
    "true",
    "!X {}",
    "2020-01-01",
]


@settings(deadline=None, max_examples=150, database=None, derandomize=True)
@given(st.booleans(), st.integers(0, 500), st.sampled_from(ODD_VALUES))
@pytest.mark.filterwarnings("ignore::torchport_compat.errors.TorchportWarning")
def test_any_value_under_any_key_works_or_gets_a_message(is_native, index, value):
    lines = (load_recipe(EVERY_KIND).to_yaml() if is_native else EVERY_KIND).splitlines()
    key = lines[index % len(lines)].partition(":")[0]
    lines[index % len(lines)] = f"{key}: {value}"
    try:
        message = timeline.format_table(Schedule(load_recipe("\n".join(lines)), 3))
    except ConfigError as error:
        message = str(error)
    assert "<recipe>:" in message or message.lstrip().startswith("epoch")


@pytest.mark.parametrize(("params", "line"), [("params: []", 3), ("params:", 3), ("", 2)])
def test_a_pruner_that_names_nothing_is_refused(params, line):
    with pytest.raises(ConfigError, match=f"<recipe>:{line}: this pruner has no params"):
        load_recipe(recipe(pruner()).replace("params: [fc.weight]", params))
