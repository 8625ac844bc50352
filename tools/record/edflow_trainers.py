"""Record 40 steps of each of edflow 0.3.0's trainers. Runs on TensorFlow 1.15."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from edflow.hooks.hook import Hook
from edflow.hooks.util_hooks import IntervalHook
from edflow.iterators import tf_trainer
from edflow.project_manager import ProjectManager

FOLDER = Path(__file__).parents[2] / "tests/fixtures/edflow"
BATCHES = np.random.RandomState(0).uniform(-1, 1, (20, 8, 6)).astype("f")
CONFIG = {"lr": 0.02, "lr_end": 0.004, "lr_decay_begin": 6, "lr_decay_end": 33, "num_steps": 40}
STAGES = {
    3: {"name": "all", "losses": ["encoder", "decoder", "critic"]},
    1: {"name": "wait", "end": 4, "losses": []},
    2: {"name": "warm up", "end": 25, "losses": ["decoder"]},
}


class Model:
    """An autoencoder with a critic."""

    def __init__(self):
        self.x = tf.placeholder(tf.float32, [None, 6])
        self.inputs = {"x": self.x}
        # With resource variables, every loss of a step sees the weights from before its updates.
        with tf.variable_scope("model", use_resource=True):
            code = tf.layers.dense(self.x, 4, tf.tanh, name="encoder")
            self.copy = tf.layers.dense(code, 6, name="decoder")
            hidden = tf.layers.Dense(3, tf.tanh, name="critic/hidden")
            score = tf.layers.Dense(1, use_bias=False, name="critic/score")
            self.real, self.fake = score(hidden(self.x)), score(hidden(self.copy))
        self.variables = tf.trainable_variables()


class StagedModel(Model, tf_trainer.TFMultiStageModel):
    def __init__(self):
        tf_trainer.TFMultiStageModel.__init__(self)
        Model.__init__(self)


class Losses:
    def make_loss_ops(self):
        model = self.model
        step = tf.cast(self.global_step, tf.float32)
        error = tf.reduce_mean(tf.square(model.copy - model.x))
        fooling = tf.reduce_mean(tf.nn.softplus(-model.fake))
        critic = tf.reduce_mean(tf.nn.softplus(-model.real) + tf.nn.softplus(model.fake))
        self.log_ops["error"] = error
        return {"encoder": error, "decoder": error + step / 40 * fooling, "critic": critic}

    def make_run_once_op(self):
        (bias,) = [v for v in self.model.variables if "decoder/bias" in v.name]
        return tf.assign(bias, tf.reduce_mean(self.model.x, 0))


class Base(Losses, tf_trainer.TFBaseTrainer):
    slow_keys = ["critic"]
    slow_factor = 0.25


class Counts(Losses, tf_trainer.TFFrequencyTrainer):
    opt_frequency = {"decoder": 1, "critic": 2, "encoder": 1}


class Nested(Losses, tf_trainer.TFFrequencyTrainer):
    opt_frequency = [["encoder", "decoder"], "critic", "decoder"]


class Turns(Losses, tf_trainer.TFListTrainer):
    def make_loss_ops(self):
        # The first optimizer's key covers the critic but its loss does not, so the critic's
        # `/Adam` slots belong to the second.
        losses = super().make_loss_ops()
        return [
            {"model": losses["encoder"]},
            {"critic": losses["critic"], "decoder": losses["decoder"]},
            {"decoder": losses["encoder"]},
        ]

    def get_learning_rate_multiplier(self, i):
        return [1.0, 0.5, 2.0][i]


class Staged(Losses, tf_trainer.TFMultiStageTrainer):
    def make_loss_ops(self):
        losses = super().make_loss_ops()
        losses["decoder"] += tf.cast(self.model.stage, tf.float32) * losses["encoder"]
        return losses


CASES = {
    "base": (Base, Model, {}),
    "base_rmsprop": (Base, Model, {"optimizer": "RMSPropOptimizer", "ckpt_freq": 20}),
    "counts": (Counts, Model, {"beta1": 0.8, "beta2": 0.99}),
    "nested": (Nested, Model, {"lr": 0.001, "lr_end": 0.03, "ckpt_freq": 10}),
    "turns": (Turns, Model, {}),
    "staged": (Staged, StagedModel, {"stages": STAGES}),
}


class Epoch:
    """The batches in order, with the parts of Chainer's iterator that edflow uses."""

    def __iter__(self):
        for index, x in enumerate(BATCHES):
            self.is_new_epoch = index == len(BATCHES) - 1
            yield {"x": x}

    def reset(self):
        pass


def record(name, root):
    trainer_class, model_class, settings = CASES[name]
    tf.reset_default_graph()
    tf.set_random_seed(1)
    ProjectManager.train = ProjectManager.checkpoints = str(root)
    model = model_class()
    trainer = trainer_class(
        dict(CONFIG, **settings),
        str(root),
        model,
        dataset=None,
        hook_freq=1,
        num_epochs=2,
        hooks=[],
    )
    trainer.initialize()
    weights = {variable.op.name: variable for variable in model.variables}
    first = trainer.session.run(weights)
    trainer.iterate(Epoch())
    last = trainer.session.run(weights)
    trainer.hooks[-1].hooks[0].writer.close()

    (FOLDER / name).mkdir(parents=True)
    for suffix in ("index", "data-00000-of-00001"):
        shutil.copy(root / f"model.ckpt-20.{suffix}", FOLDER / name)
    (events,) = root.glob("events.*")
    logged = {}
    for event in tf.train.summary_iterator(str(events)):
        for value in event.summary.value:
            logged.setdefault(value.tag, []).append([event.step, value.simple_value])
    arrays = {f"{name}/first/{key}": value for key, value in first.items()}
    arrays.update({f"{name}/last/{key}": value for key, value in last.items()})
    return arrays, logged


def logging_steps(start, limit):
    steps = []

    class Note(Hook):
        def after_step(self, step, *_):
            steps.append(step)

    hook = IntervalHook([Note()], interval=start, modify_each=1, max_interval=limit)
    for step in range(3001):
        hook.before_step(step, None, None, None)
        hook.after_step(step, None)
    return steps


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    arrays, logs = {"batches": BATCHES}, {}
    for name in CASES:
        with tempfile.TemporaryDirectory() as root:
            weights, logs[name] = record(name, Path(root))
        arrays.update(weights)
    intervals = [(1, 1000), (3, 500), (1, 512), (700, 400), (250, 250)]
    index = {"logs": logs, "intervals": [[*pair, logging_steps(*pair)] for pair in intervals]}
    np.savez_compressed(FOLDER / "recorded.npz", **arrays)
    (FOLDER / "recorded.json").write_text(json.dumps(index) + "\n")


if __name__ == "__main__":
    main()
