import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import torchport
from tests.export.exported import Exported
from torchport import demo
from torchport.cli.factory import build_model, resolve

NET = "torchport.demo:DigitsNet"
SHAPE = ("--input-shape", "1,1,8,8")
X = torch.rand(5, 1, 8, 8, generator=torch.Generator().manual_seed(0))

FACTORIES = """
import torch, torchport
from torchport.demo import DigitsNet

def estimator():
    return torchport.Estimator(torchport.ClassificationEstimatorModule(DigitsNet()))

class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(9, 2)
        self.rnn = torchport.nn.RNN(torchport.nn.GRUCell(2, 3), return_sequences=True)

    def forward(self, tokens, state):
        return self.rnn(self.words(tokens), state)

def search(model_dir=None):
    dnn = torchport.adanet.simple_dnn.Generator(optimizer=torch.optim.SGD, layer_size=4, seed=0)
    head = torchport.adanet.MultiClassHead(5)
    return torchport.adanet.Estimator(head, dnn, 2, force_grow=True, model_dir=model_dir)

def number():
    return 3
"""
CONFIG = """
model:
  class_path: torchport.ClassificationEstimatorModule
  init_args:
    model: {class_path: torchport.demo.DigitsNet}
"""


@pytest.fixture(scope="module")
def factories(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "export_factories.py"
    path.write_text(FACTORIES)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model directory with TensorFlow's run, carried on for two steps, and its Estimator."""
    folder = demo.copy_run(tmp_path_factory.mktemp("run"))
    module = torchport.ClassificationEstimatorModule(
        demo.DigitsNet(),
        optimizer="MomentumOptimizer",
        optimizer_params={"learning_rate": 0.05, "momentum": 0.9},
    )
    estimator = torchport.Estimator(module, folder)
    estimator.train(torchport.array_input_fn(X, torch.arange(5), batch_size=5), steps=2)
    return folder, module


def test_straight_from_a_tensorflow_checkpoint(cli, tmp_path):
    folder, output = demo.copy_run(tmp_path / "run"), tmp_path / "digits.onnx"
    options = ("--channels-last", "--opset", 13, "--output-names", "logits")
    status, out, err = cli("export", folder, "--model", NET, *SHAPE, "-o", output, *options)
    assert (status, err) == (0, "")
    assert f"Wrote {output} (opset 13, step 120)" in out
    model, net = Exported(output), demo.DigitsNet().eval()
    assert (model.inputs, model.outputs) == (
        {"images": ["batch", 8, 8, 1]},
        {"logits": ["batch", 10]},
    )
    report = torchport.load_tf_checkpoint(net, folder, example_inputs=(X,))
    torch.testing.assert_close(model.run(X.permute(0, 2, 3, 1)), [net(X).detach()])
    np.testing.assert_array_equal(
        model.weights["classifier.weight"] != 0, report.masks["classifier.weight"]
    )


def test_a_bare_network_from_a_front_ends_checkpoint(cli, trained, tmp_path):
    folder, module = trained
    assert cli("export", folder, "--model", NET, *SHAPE, "-o", tmp_path / "net.onnx")[0] == 0
    model = Exported(tmp_path / "net.onnx")
    assert model.metadata["global_step"] == "122"
    model.assert_matches(module.model, X)


@pytest.mark.parametrize("source", ["estimator", "config"])
def test_a_front_ends_predictions(source, cli, trained, factories, tmp_path):
    folder, module = trained
    (tmp_path / "fit.yaml").write_text(CONFIG)
    flag = (
        ("--config", tmp_path / "fit.yaml")
        if source == "config"
        else ("--model", f"{factories}:estimator")
    )
    output = tmp_path / "net.onnx"
    status, _, err = cli("export", folder / "torchport-122.ckpt", *flag, *SHAPE, "-o", output)
    assert (status, err) == (0, "")
    model = Exported(output)
    assert model.metadata["global_step"] == "122"
    model.assert_matches(module.prediction_module(), X)


def test_an_adanet_ensemble(cli, factories, tmp_path):
    search, x = resolve(f"{factories}:search")(tmp_path / "run"), X.flatten(1)
    search.train(torchport.array_input_fn(x, torch.arange(5), batch_size=5), max_steps=4)
    output, flags = (
        tmp_path / "net.onnx",
        ("--model", f"{factories}:search", "--input-shape", "1,64"),
    )
    status, _, err = cli("export", tmp_path / "run", *flags, "-o", output)
    assert status == 0, err
    model = Exported(output)
    (predicted,) = search.predict(lambda: [(x, None)], yield_single_examples=False)
    assert list(model.outputs) == list(predicted)
    for exported, expected in zip(model.run(x), predicted.values(), strict=True):
        np.testing.assert_allclose(exported, expected, atol=1e-5)


def test_named_examples_and_a_dynamic_length(cli, factories, tmp_path):
    net, output = build_model(f"{factories}:Tagger"), tmp_path / "tagger.onnx"
    save_file(net.state_dict(), tmp_path / "tagger.safetensors")
    np.savez(tmp_path / "in.npz", state=np.ones((1, 3)), tokens=np.array([[3, 8]]))
    output.write_text("old")
    status, _, err = cli(
        *(
            "export",
            tmp_path / "tagger.safetensors",
            "--model",
            f"{factories}:Tagger",
            "-o",
            output,
        ),
        *("--inputs", tmp_path / "in.npz", "--dynamic-axes", "tokens=1:time", "--force"),
    )
    assert (status, err) == (0, "")
    model = Exported(output)
    assert model.inputs == {"tokens": ["batch", "time"], "state": ["batch", 3]}
    model.assert_matches(net, torch.randint(9, (4, 7)), torch.randn(4, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{run} -o {out}", "--model file.py:factory"),
        ("{run} -o {out} --model {net}", "--input-shape"),
        ("{run} -o {run}/checkpoint --force --model {net}", "must end in .onnx"),
        ("{run} -o {old} --model {net}", "--force"),
        ("{run}/nowhere -o {out} --model {net}", "nowhere"),
        ("{run} -o {out} --model {net} --input-shape 1,eight", "takes sizes such as"),
        ("{run} -o {out} --model {net} --input-shape 1,8:real", "'real' is not a type"),
        ("{run} -o {out} --model {net} --input-shape 1,3,8,8", "fails on the example inputs"),
        ("{run} -o {out} --model {net} --inputs {old}", "not an .npz file"),
        ("{run} -o {out} --model {net} --dynamic-axes 1", "x=1:time"),
        ("{run} -o {out} --model {net} --input-shape 1,1,8,8 --scope net", "nothing to map"),
        ("{run} -o {out} --model {code}:number", "not an nn.Module or an Estimator"),
        (
            "{run} -o {out} --model {code}:Tagger --input-shape 1,2:int64 --input-shape 1,3",
            "does not fit",
        ),
    ],
)
def test_a_fault_gives_one_message_and_no_file(
    arguments, message, cli, trained, factories, tmp_path
):
    old = tmp_path / "old.onnx"
    old.write_text("old")
    words = {
        "run": trained[0],
        "out": tmp_path / "new.onnx",
        "old": old,
        "net": NET,
        "code": factories,
    }
    status, out, err = cli("export", *(word.format(**words) for word in arguments.split()))
    assert (status, out, err.count("error: ")) == (1, "", 1)
    assert message in err
    assert list(tmp_path.iterdir()) == [old]
