import json

import pytest
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.types_pb2 import DT_STRING

from tests.helpers.graphs import FLOAT, GraphBuilder
from tests.translation.training.cases import case_of, folder_of
from torchport.demo.digits import DATA
from torchport.translation.choosing import choose
from torchport_compat.errors import ConfigError
from torchport_compat.graph import read_graph


def chosen(path, **names):
    choice = choose(read_graph(folder_of(path) if isinstance(path, str) else path), **names)
    op = choice.training and choice.training.op
    return [*map(str, choice.inputs)], [*map(str, choice.outputs)], op


def test_an_estimator_gives_its_iterator_and_what_its_loss_reads():
    inputs = ["IteratorGetNext:0", "IteratorGetNext:1"]
    assert chosen(DATA / "tf_run") == (inputs, ["net/logits/BiasAdd:0"], "train/Momentum")


def test_a_fed_rate_is_the_last_input_unless_it_is_fixed():
    assert chosen("fed_rate")[0] == ["x:0", "labels:0", "rate:0"]
    assert chosen("fed_rate", fixed={"rate": 0.1})[0] == ["x:0", "labels:0"]


def test_training_needs_its_inputs_only_if_it_was_asked_for():
    assert chosen("adam", inputs=["x"]) == (["x:0"], ["logits/BiasAdd:0"], None)
    assert chosen("adam", outputs=["hidden/Tanh"], train_op=False) == (
        ["x:0"],
        ["hidden/Tanh:0"],
        None,
    )
    with pytest.raises(ConfigError, match=r"(?s)labels:0  int64  \[\?\].*Add --input labels:0"):
        chosen("adam", inputs=["x"], train_op="Own")


def test_several_training_ops_are_offered_and_a_loss_picks_one():
    with pytest.raises(ConfigError, match=r"(?s)noise:0  float32  \[\?, 2\].*--train-op judging"):
        chosen("adversarial")
    assert chosen("adversarial", outputs=["maker/BiasAdd"]) == (
        ["noise:0"],
        ["maker/BiasAdd:0"],
        None,
    )
    assert chosen("adversarial", outputs=["maker/BiasAdd"], loss="sub")[2] == "judging"


@pytest.mark.parametrize(
    "name", ["deep_q", "centre_loss", "penn_treebank", "actor_by_fed_gradient", "tagger"]
)
def test_the_output_is_the_prediction_and_no_target_or_hidden_layer(name):
    assert chosen(name)[1] == case_of(name)["outputs"]


def test_a_gan_is_offered_its_generator():
    with pytest.raises(ConfigError, match="--output generator/conv2d_transpose/Tanh:0 --train"):
        chosen("dcgan_discriminator", train_op="train_discriminator")


def test_training_that_cannot_be_carried_over_is_never_dropped_silently():
    choice = choose(read_graph(folder_of("custom_gradient")), outputs=["logits/BiasAdd"])
    assert choice.training is None
    assert "'IdentityN' has a custom gradient" in choice.warnings[0]
    with pytest.raises(ConfigError, match="custom gradient"):
        chosen("custom_gradient", train_op="Momentum")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"outputs": ["logit/BiasAdd"]}, "Did you mean 'logits/BiasAdd'"),
        ({"train_op": "Mean"}, "'Mean' trains no variable. The training ops are: 'Own'"),
        ({"signature": "predict"}, "has no signature 'predict'"),
        ({"inputs": ["x", "x:0"]}, "x:0 is given twice"),
    ],
)
def test_wrong_names(names, message):
    with pytest.raises(ConfigError, match=message):
        chosen("adam", **names)


@pytest.mark.parametrize(
    "name", ["cartpole-dqn", "fsrcnn-x3", "lyrics-static-rnn", "mnist-ema", "stock-rnn"]
)
def test_public_runs_need_no_names(shared, name):
    case = json.loads((shared / "graphs" / name / "case.json").read_text())
    expected = (case["train"]["inputs"], case["outputs"], case["train"]["op"])
    assert chosen(shared / "graphs" / name / case["path"]) == expected


def test_a_graph_that_decodes_files_is_offered_a_cut(shared):
    with pytest.raises(ConfigError, match="--input Mfcc:0"):
        chosen(shared / "graphs/kws-lstm-peephole/model/LSTM_S.pb")


def test_the_cut_that_is_suggested_after_strings_lies_after_their_gathers(tmp_path):
    graph = GraphBuilder()
    text = AttrValue(type=DT_STRING)
    words = graph.add("Placeholder", "words", dtype=text)
    kept = graph.add("GatherNd", "kept", words, graph.constant("places", [[0]]), Tparams=text)
    graph.dense("dense", graph.add("StringToNumber", "numbers", kept, out_type=FLOAT), 4, 2)
    with pytest.raises(ConfigError, match=r"(?s)holds strings.*-o port --input numbers:0$"):
        chosen(graph.save(tmp_path / "graph.pb"))
