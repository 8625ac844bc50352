"""What differs on a GPU, tried on the stand-in device and on CUDA."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn
from torch.overrides import TorchFunctionMode

import torchport
from tests.helpers.devices import on_each_device
from tests.helpers.processes import run_in_child
from tests.helpers.trainers import make_trainer
from tests.runtime.toy import Toy, data, numbered
from torchport import adanet
from torchport.demo import DigitsNet, copy_run, load_digits
from torchport.demo.digits import DATA
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport.runtime.trainer_factory import single_device_trainer
from torchport_compat.errors import TorchportWarning


def verify(net, folder):
    """Against the logits that TensorFlow gave for the digits that the demo holds out."""
    with np.load(DATA / "tensorflow.npz") as recorded:
        logits = recorded["logits"]
    np.savez(folder / "a.npz", images=load_digits()[0][-len(logits) :, None], logits=logits)
    return torchport.verify(net, folder / "a.npz")


@on_each_device
def test_a_checkpoint_loads_verifies_and_exports_there(device, tmp_path):
    net, x = DigitsNet().to(device.name), torch.rand(2, 1, 8, 8).to(device.name)
    torchport.load_tf_checkpoint(net, copy_run(tmp_path / "run"), example_inputs=(x,))
    assert verify(net, tmp_path).passed
    torchport.export_onnx(net, tmp_path / "a.onnx", (x,))
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (exported,) = session.run(None, {session.get_inputs()[0].name: x.cpu().numpy()})
    assert next(net.parameters()).device.type == device.name
    np.testing.assert_allclose(exported, net.cpu().eval()(x.cpu()).detach(), atol=1e-4)


class Classifier(torchport.Model):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x).sigmoid()


def with_recall(model, x, y):
    outputs, recall = model(x), torchport.metrics.Recall()
    if y is None:
        return torchport.EstimatorSpec(outputs)
    recall.update_state(y, outputs)
    return torchport.EstimatorSpec(outputs, (outputs - y).square().mean(), {"recall": recall})


@on_each_device
@pytest.mark.parametrize("style", [{"model_fn": with_recall}, {"loss": "bce", "metrics": ["auc"]}])
def test_a_models_metrics_follow_it_there_and_back(device, style):
    def fit_twice(accelerator):
        torch.manual_seed(0)
        model, x, y = Classifier(), data()[0], (data()[1] > 0).float()
        model.compile("adam", session_cfg={"accelerator": accelerator}, **style)
        for _ in range(2):
            model.fit(x, y, batch_size=8, epochs=2, validation_data=(x, y), shuffle=False)
        return model.evaluate(x, y)

    assert fit_twice(device.accelerator) == pytest.approx(fit_twice("cpu"), abs=1e-5)


@on_each_device
def test_a_fused_optimizer_resumes_there(device, tmp_path):
    def train(folder, step, accelerator):
        torch.manual_seed(0)
        module = torchport.ClassificationEstimatorModule(
            nn.Linear(3, 3), optimizer="AdamW", optimizer_params={"fused": True}
        )
        run = torchport.Estimator(module, folder, {"accelerator": accelerator})
        return run.train([(data()[0], data()[0].argmax(1))], max_steps=step).module.state_dict()

    train(tmp_path, 2, "cpu")
    torch.testing.assert_close(train(tmp_path, 4, device.accelerator), train(None, 4, "cpu"))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def float16(request, monkeypatch):
    """Settings for "16-mixed". On a CPU, Lightning would take bfloat16, which has no scaler."""
    if request.param == "cpu":
        monkeypatch.setattr(
            _AcceleratorConnector,
            "_check_and_init_precision",
            lambda _: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
        )
        return {}
    return {"accelerator": "gpu", "precision": "16-mixed"}


@pytest.mark.parametrize("is_reopened", [False, True])
def test_the_gradient_scaler_lasts_across_calls(float16, is_reopened, tmp_path):
    x, y = data()
    batches = [(x, 100 * y)]  # which overflows until the scale has come down
    whole = torchport.Estimator(Toy(), None, float16).train(batches, steps=20).module
    run = torchport.Estimator(Toy(), tmp_path, float16)
    for _ in range(4):
        run = torchport.Estimator(Toy(), tmp_path, float16) if is_reopened else run
        run.train(batches, steps=5)
    assert 0 < whole.named_optimizers["all"].state[whole.net[0].bias]["step"] < 15
    torch.testing.assert_close(run.module.state_dict(), whole.state_dict())


class NanGradient(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (self.bias - self.bias.detach()).abs().sqrt()


@pytest.mark.parametrize("has_nan_weights", [False, True])
def test_one_diverged_candidate_does_not_stop_the_rest(float16, has_nan_weights):
    torch.manual_seed(0)
    x, bad = data()[0], nn.Linear(3, 3) if has_nan_weights else NanGradient(3, 3)
    if has_nan_weights:
        nn.init.constant_(bad.weight, torch.nan)
    pool, scales = {"bad": bad, "good": nn.Linear(3, 3)}, []
    search = adanet.AutoEnsembleEstimator(
        adanet.MultiClassHead(3), pool, 60, verbose=False, config=float16
    )
    note = LambdaCallback(
        on_train_end=lambda t, _: scales.append(t.precision_plugin.scaler.get_scale())
    )
    with pytest.warns(TorchportWarning, match="bad.* is dropped"):
        search.train([(x, x.argmax(1))], [note], max_steps=60)
    assert "good" in search.module.best.name
    assert scales[0] >= 2**12


def cudnn_precisions():
    return {torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision}


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_tf32_is_off_unless_it_is_asked_for(is_asked_for, tmp_path):
    def work():
        if is_asked_for:
            torch.set_float32_matmul_precision("high")
        module, net, seen = Toy(), DigitsNet(), []
        for watched in (module.net, net):
            watched.register_forward_hook(lambda *_: seen.append("tf32" in cudnn_precisions()))
        run = torchport.Estimator(module).train(numbered)
        run.evaluate(numbered)
        for _ in run.predict(numbered):
            assert cudnn_precisions() == {"tf32"}
        make_trainer(max_steps=8).fit(module, torch.utils.data.DataLoader(numbered(), None))
        verify(net, tmp_path)
        assert set(seen) == {is_asked_for}
        assert cudnn_precisions() == {"tf32"}

    run_in_child(work)


@pytest.mark.parametrize(("devices", "rank", "index"), [([2], 0, 2), (4, 3, 3), ("1,3", 1, 3)])
def test_each_process_predicts_on_its_own_gpu(devices, rank, index, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    with mock.patch("torch.cuda.device_count", return_value=4):
        trainer = single_device_trainer(torchport.RunConfig(accelerator="gpu", devices=devices))
    assert trainer.strategy.root_device == torch.device("cuda", index)


def test_cudnn_gets_contiguous_states():
    class Check(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.lstm:
                seen.extend(state.is_contiguous() for state in args[1])
            return function(*args, **(kwargs or {}))

    seen, layer = [], torchport.nn.RNN(torchport.nn.LSTMCell(3, 8))
    with Check():
        layer(torch.ones(2, 5, 3), initial_state=list(torch.ones(2, 16).chunk(2, 1)))
    assert seen == [True, True]


def test_building_a_module_exchanges_no_statistics():
    class Building(Toy):
        def build(self, batch):
            self(batch[0])

    module = Building()
    module.net.append(torchport.nn.synchronize_batch_norm(nn.BatchNorm1d(1)))
    with forked_ranks(2, threads=1), mock.patch("torch.distributed.all_reduce") as exchange:
        module.ensure_built(data)
        assert not exchange.called
        module(data()[0])
        assert exchange.called
