"""`torchport convert --model`."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.helpers.trainers import make_trainer
from tests.migrate import convertible, ports
from tests.migrate.recordings import arrays, difference, recording


@pytest.fixture
def convert(cli, tmp_path):
    def run(name, factory, output, *options):
        model = factory if ":" in factory else f"tests.migrate.convertible:{factory}"
        return cli("convert", recording(name), "--model", model, "-o", tmp_path / output, *options)

    return run


def fit(module, batches, path, max_steps):
    trainer = make_trainer(max_steps=max_steps)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=path)
    return trainer


@pytest.mark.parametrize("factory", ["Regression", "Steps"])
def test_a_ckpt_resumes_along_the_curve(convert, tmp_path, factory):
    status, out, err = convert("autoencoder", factory, "a.ckpt", "--input-shape", "1,4,6,3")
    assert (status, err) == (0, "")
    assert "net/conv2d/kernel" in out
    assert torch.load(tmp_path / "a.ckpt", weights_only=True)["torchport"]["step"] == 10

    module, stored = getattr(convertible, factory)(), arrays("autoencoder")
    batches = list(zip(stored["x"], stored["y"], strict=True))
    assert fit(module, batches, tmp_path / "a.ckpt", max_steps=30).global_step == 30
    torch.testing.assert_close(torch.tensor(module.losses), stored["losses"], rtol=1e-4, atol=0)


def test_masks_hold_after_resuming(convert, tmp_path):
    assert convert("pruned", "pruned_classifier", "a.ckpt", "--input-shape", "1,2,3,3")[0] == 0
    masks = torch.load(tmp_path / "a.ckpt", weights_only=True)["torchport"]["tf_import"]["masks"]
    module = convertible.pruned_classifier()
    fit(module, [(torch.randn(4, 2, 3, 3), torch.arange(4))], tmp_path / "a.ckpt", max_steps=43)
    assert module.global_step == 43
    assert torch.equal(module.get_network()[2].weight != 0, masks["2.weight"])


@pytest.mark.parametrize(
    ("factory", "options", "halvings"),
    [
        ("halved_each_step", [], 10),
        ("halved_each_epoch", ["--steps-per-epoch", 5], 2),
        ("halved_each_epoch", [], 0),
    ],
)
def test_schedulers_are_brought_up_to_date(convert, tmp_path, factory, options, halvings):
    _, _, err = convert("autoencoder", factory, "a.ckpt", "--input-shape", "1,4,6,3", *options)
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01 / 2**halvings
    assert convertible.Regression.load_from_checkpoint(tmp_path / "a.ckpt").decay == 0.5
    assert ("starts from its beginning" in err) == (not halvings)


def test_safetensors_from_a_model_file(convert, tmp_path):
    (tmp_path / "port.py").write_text("from tests.migrate.ports import text_convolution as make")
    factory, shape = f"{tmp_path / 'port.py'}:make", "--input-shape=2,6:int64"
    assert convert("text_convolution", factory, "a.safetensors", shape)[0] == 0
    net = ports.text_convolution()
    net.load_state_dict(load_file(tmp_path / "a.safetensors"))
    assert difference(net, "text_convolution") < 1e-5
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert file.metadata()["global_step"] == "10"


def test_an_ambiguity_writes_only_the_map(convert, tmp_path):
    status, out, err = convert("twins", "twins", "a.ckpt", "--write-map", tmp_path / "map.yaml")
    assert (status, out, err.count("error:")) == (1, "", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["map.yaml"]
    assert convert("twins", "twins", "a.ckpt", "--map", tmp_path / "map.yaml")[0] == 0


def test_lenient_and_scope(convert):
    status, out, _ = convert("twins", "twins", "a.ckpt", "--lenient", "--scope", "left")
    assert status == 0
    assert "Missing parameters: 1.weight, 1.bias" in out


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("a.pt", [], "must end in .ckpt or .safetensors"),
        ("a.ckpt", ["--input-shape", "1,x"], "--input-shape takes sizes"),
        ("a.ckpt", ["--write-map", "model.index"], "must end in .yaml"),
        ("a.ckpt", ["--steps-per-epoch", "0"], "at least 1"),
        ("a.ckpt", ["--weights-only"], ".safetensors"),
    ],
)
def test_bad_options(convert, tmp_path, output, options, message):
    status, _, err = convert("twins", "twins", output, *options)
    assert status == 1
    assert message in err
    assert not list(tmp_path.iterdir())


def test_files_are_replaced_only_when_forced_and_never_tensorflows(convert, tmp_path):
    def run(output, *options):
        return convert("twins", "twins", output, "--lenient", "--scope", "left", *options)

    assert run("a.ckpt")[0] == 0
    assert "--force" in run("a.ckpt")[2]
    assert run("a.ckpt", "--force")[0] == 0
    shutil.copytree(recording("twins"), tmp_path / "run")
    (tmp_path / "run/old.ckpt").write_bytes(b"a checkpoint in one file")
    for name in ("run/model.ckpt", "run/old.ckpt"):
        assert "never replaced" in run(name, "--force")[2]
