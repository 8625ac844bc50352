"""Lightning's own callbacks and habits, under an Engine."""

import os
import signal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import TensorBoardLogger

from tests.helpers.events import scalars
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, data, numbered
from torchport import Estimator, array_input_fn
from torchport.runtime import Engine

INPUT = array_input_fn(*data(), 4)


def test_model_checkpoint_writes_files_that_resume(tmp_path):
    hook = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    unbroken, resumed = Engine(Toy(0.3), None, {"seed": 0}), Engine(Toy(0.3))
    unbroken.train(INPUT, max_steps=9, hooks=[hook])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step=4.ckpt", "step=8.ckpt"]
    resumed.restore(path=tmp_path / "step=4.ckpt")
    resumed.train(INPUT, max_steps=9)
    assert_same_weights(resumed.module, unbroken.module)


def test_a_monitor_needs_no_logger_of_the_users(tmp_path):
    engine = Engine(Toy(rate=0.25), tmp_path, {"log_every_n_steps": 2})
    engine.train(INPUT, steps=4, hooks=[LearningRateMonitor("step")])
    rates = scalars(tmp_path, "lr-" + type(engine.module.named_optimizers["all"]).__name__)
    assert (rates[1], rates[3]) == (0.25, 0.25)
    assert list(scalars(tmp_path, "loss")) == [1]


def test_a_logger_in_the_config_gets_the_loss(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    engine = Engine(Toy(), None, {"logger": logger, "log_every_n_steps": 2})
    engine.train(INPUT, steps=4)
    assert scalars(logger.log_dir, "loss")[3] == engine.module.last_loss.item()


@pytest.mark.parametrize("devices", [1, 2])
def test_hooks_can_monitor_the_evaluations_on_the_way(devices, tmp_path):
    best = ModelCheckpoint(tmp_path / "best", "{step}", monitor="val_label", mode="max")
    hooks = [EarlyStopping("val_label", patience=2), best, TQDMProgressBar()]
    estimator = Estimator(Toy(), tmp_path, {"devices": devices})
    results = estimator.train_and_evaluate(
        INPUT, numbered(), max_steps=99, eval_every_n_steps=8, hooks=hooks
    )
    assert results["global_step"] == 24  # the labels' mean never improves
    assert best.best_model_path.endswith("step=8.ckpt")


def test_a_hook_can_change_the_gradients_after_the_backward_pass():
    class HoldFirstLayer(Callback):
        def on_before_backward(self, trainer, module, loss):
            self.loss = loss

        def on_after_backward(self, trainer, module):
            module.net[0].weight.grad.zero_()

    module, hook = Toy(), HoldFirstLayer()
    Engine(module).train(INPUT, steps=2, hooks=[hook])
    assert torch.equal(module.net[0].weight, Toy().net[0].weight)
    assert not torch.equal(module.net[0].bias, Toy().net[0].bias)
    assert hook.loss == module.last_loss


def test_ctrl_c_is_a_keyboard_interrupt():
    hook = LambdaCallback(on_train_batch_end=lambda *_: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        Engine(Toy()).train(INPUT, hooks=[hook])


def test_a_sigterm_after_the_last_step_still_exits(tmp_path):
    engine = Engine(Toy(), tmp_path)
    hook = LambdaCallback(on_train_end=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        engine.train(INPUT, steps=2, hooks=[hook])
    assert engine.latest_checkpoint().name == "torchport-2.ckpt"


def test_an_evaluation_leaves_sigterm_to_the_process():
    seen = []
    hook = LambdaCallback(
        on_validation_batch_end=lambda *_: seen.append(signal.getsignal(signal.SIGTERM))
    )
    Engine(Toy()).evaluate(INPUT, steps=1, hooks=[hook])
    assert seen == [signal.getsignal(signal.SIGTERM)]
