"""Drafting canned estimators from their graphs."""

import re

import pytest

from tests.helpers.canned import NAMES, Recordings, check_follows_tensorflow
from torchport.translation.canned import draft_estimator
from torchport.translation.canned.source import call, write_module
from torchport_compat.graph import read_graph


@pytest.fixture(scope="module")
def runs(fixtures, tmp_path_factory):
    return Recordings(fixtures, tmp_path_factory.mktemp("canned"))


def made(source):
    namespace = {}
    exec(source, namespace)
    return namespace["make_estimator"]()


@pytest.mark.parametrize("name", NAMES)
def test_a_draft_follows_tensorflow_once_its_notes_are_seen_to(runs, name, tmp_path):
    folder = runs.copy(name, tmp_path)
    draft = draft_estimator(read_graph(folder))
    assert draft.class_name == runs.estimators[name][0]
    assert all(re.search("key of weight_column|path of the vocabulary", n) for n in draft.notes)
    source = re.sub(r'"[^"]*/(\w+\.txt)"', rf'"{runs.folder}/\1"', draft.source)
    check_follows_tensorflow(runs, name, made(source.replace("...", '"weight"')))


def test_the_command_names_the_class_and_writes_the_draft(runs, cli, tmp_path):
    status, out, _ = cli("translate", runs.folder / "linear_classifier", "-o", tmp_path / "out")
    assert status == 0
    assert "Use torchport.estimator.LinearClassifier" in out
    estimator = made((tmp_path / "out/estimator.py").read_text(encoding="utf-8"))
    assert estimator.model_dir == runs.folder / "linear_classifier"


def test_text_from_the_graph_stays_text():
    text = "\"')\nraise SystemExit  # \\"
    column = call("fc.categorical_column_with_vocabulary_list", text, [text, b"\xff"])
    estimator = call(
        "torchport.estimator.LinearClassifier", model_dir=text, feature_columns=[column]
    )
    (column,) = made(write_module(estimator, [text])).feature_columns
    assert (column.name, column.vocabulary) == (text, (text.encode(), b"\xff"))
