"""Record SparseML 1.0.1's TensorFlow side: pruning runs, masks of tied weights, and schedules."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from _sparseml import sparseml

estimators = sparseml("tensorflow_v1.models.estimator")
optim = sparseml("tensorflow_v1.optim")

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures/recipes"

BATCH_SIZE, STEPS_PER_EPOCH, STOP_STEP, LAST_STEP = 16, 8, 24, 64
KERNELS = ["net/conv2/kernel", "net/fc1/kernel"]
MOMENTUM = ("MomentumOptimizer", {"learning_rate": 0.1, "momentum": 0.9})
ADAM = ("AdamOptimizer", {"learning_rate": 0.02})
FTRL = ("FtrlOptimizer", {"learning_rate": 0.2})

RECIPE = """\
modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: 8
  - !GMPruningModifier
    params: {params}
    init_sparsity: 0.05
    final_sparsity: {final}
    start_epoch: 1
    end_epoch: 7
    update_frequency: {frequency}
    inter_func: {curve}
    mask_type: {mask_type}
"""
DEFAULTS = {
    "params": json.dumps(KERNELS),
    "final": 0.6,
    "frequency": 0.5,
    "curve": "cubic",
    "mask_type": "unstructured",
}
RUNS = {
    "unstructured": (MOMENTUM, {}),
    "adam": (ADAM, {"curve": "linear", "final": 0.3, "params": "__ALL__"}),
    "ftrl": (FTRL, {"curve": "inverse_cubic"}),
    "before_an_update": (MOMENTUM, {"frequency": 0.375}),
    "channel": (MOMENTUM, {"mask_type": "channel", "final": 0.4}),
    "filter": (MOMENTUM, {"mask_type": "filter", "params": '["re:net/conv./kernel"]'}),
    "block_1x4": (ADAM, {"mask_type": "[1, 4]"}),
    "block_4x1": (MOMENTUM, {"mask_type": "[4, 1]"}),
}

PRUNERS = [
    {"start_epoch": 1, "end_epoch": 3, "update_frequency": 0.5, "inter_func": "cubic"},
    {"start_epoch": -1, "end_epoch": 4.5, "update_frequency": -1, "inter_func": "cubic"},
    {"start_epoch": 0.5, "end_epoch": 5.5, "update_frequency": 0.3, "inter_func": "linear"},
    {"start_epoch": 0, "end_epoch": 6, "update_frequency": 0.01, "inter_func": "inverse_cubic"},
]
RATES = [
    [("LearningRate", "start_epoch: 1, end_epoch: 5, init_lr: 0.1, lr_class: StepLR, "
      "lr_kwargs: {step_size: 1.5, gamma: 0.5}")],
    [("LearningRate", "start_epoch: 0, end_epoch: 4, init_lr: 0.2, lr_class: ExponentialLR, "
      "lr_kwargs: {gamma: 0.9}")],
    [("LearningRate", "start_epoch: 0.5, init_lr: 0.1, lr_class: MultiStepLR, "
      "lr_kwargs: {milestones: [2, 3.3], gamma: 0.1}"),
     ("SetLearningRate", "start_epoch: 4.5, learning_rate: 0.03")],
    [("SetLearningRate", "start_epoch: 0, learning_rate: 0.5"),
     ("SetLearningRate", "learning_rate: 0.25")],
]  # fmt: skip


def network(images):
    with tf.variable_scope("net"):
        x = tf.layers.conv2d(images, 4, 3, padding="same", activation=tf.tanh, name="conv1")
        x = tf.layers.conv2d(x, 8, 3, strides=2, padding="same", activation=tf.tanh, name="conv2")
        x = tf.layers.dense(tf.layers.flatten(x), 12, activation=tf.tanh, name="fc1")
        return tf.layers.dense(x, 10, name="fc2")


def input_fn():
    digits = np.load(str(ROOT / "torchport/demo/data/digits.npz"))
    count = BATCH_SIZE * STEPS_PER_EPOCH
    images = digits["images"][:count, :, :, None].astype(np.float32) / 16
    labels = np.eye(10, dtype=np.float32)[digits["labels"][:count]]
    return tf.data.Dataset.from_tensor_slices((images, labels)).batch(BATCH_SIZE).repeat()


class Watcher(tf.train.SessionRunHook):
    """Keeps each step's loss and the masks with which it was computed."""

    def __init__(self):
        self.steps = []

    def begin(self):
        masks = [v for v in tf.global_variables() if v.op.name.endswith("nm_mask")]
        self.fetches = {v.op.name.split("/")[1]: v for v in masks}
        self.fetches["losses"] = tf.get_default_graph().get_tensor_by_name("loss/loss:0")

    def before_run(self, context):
        return tf.train.SessionRunArgs(self.fetches)

    def after_run(self, context, values):
        self.steps.append({name: np.copy(value) for name, value in values.results.items()})


def record_run(name, optimizer, settings):
    """One unbroken run. Its checkpoint from the middle is kept, with all its losses and masks."""
    folder = FIXTURES / name
    folder.mkdir(parents=True)
    (folder / "recipe.yaml").write_text(RECIPE.format(**{**DEFAULTS, **settings}))
    watcher = Watcher()
    with tempfile.TemporaryDirectory() as scratch:
        params = {
            "loss": "cross_entropy",
            "metrics": ["accuracy"],
            "optimizer": optimizer[0],
            "optimizer_params": optimizer[1],
            "recipe_path": str(folder / "recipe.yaml"),
            "steps_per_epoch": STEPS_PER_EPOCH,
            "eval_every_n_steps": 1000,
            "logs_dir": scratch,
        }
        config = tf.estimator.RunConfig(tf_random_seed=1, save_checkpoints_steps=STOP_STEP)
        model_fn = estimators.ClassificationEstimatorModelFn().create(network)
        estimator = tf.estimator.Estimator(model_fn, scratch, config, params)
        estimator.train(input_fn, max_steps=LAST_STEP, hooks=[watcher])
        for suffix in ("index", "data-00000-of-00001"):
            shutil.copy(f"{scratch}/model.ckpt-{STOP_STEP}.{suffix}", str(folder))
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "model.ckpt-{STOP_STEP}"\n')
    history = {key: np.stack([step[key] for step in watcher.steps]) for key in watcher.steps[0]}
    masks = {key: values.astype(bool) for key, values in history.items() if key != "losses"}
    np.savez_compressed(
        str(folder / "run.npz"), losses=history["losses"], optimizer=json.dumps(optimizer), **masks
    )


def record_ties():
    """Masks of weights that take only three magnitudes, so that the order of ties decides."""
    random = np.random.RandomState(0)
    arrays = {}
    for layer, shape in [("conv", (2, 3, 8, 4)), ("dense", (24, 8))]:
        weight = arrays[layer] = random.randint(-2, 3, shape).astype(np.float32)
        for mask_type in ["unstructured", "channel", "filter", "[1, 4]", "[4, 1]", "[-1, 1]"]:
            if (layer, mask_type) != ("dense", "filter"):
                with tf.Graph().as_default(), tf.Session() as session:
                    creator = optim.load_mask_creator(mask_type)
                    mask = creator.create_sparsity_mask(tf.constant(weight), 0.45)
                    arrays[f"{layer} {mask_type}"] = session.run(mask).astype(bool)
    np.savez_compressed(str(FIXTURES / "ties.npz"), **arrays)


def as_recipe(modifiers):
    return "modifiers:\n" + "".join(
        f"  - !{name}Modifier\n" + _indented(keys) for name, keys in modifiers
    )


def _indented(keys):
    head, _, arguments = keys.partition(", lr_kwargs")
    lines = head.split(", ") + (["lr_kwargs" + arguments] if arguments else [])
    return "".join(f"    {line}\n" for line in lines)


def record_schedule(recipe, steps_per_epoch, fetch):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.layers.dense(tf.zeros([1, 2]), 2, name="fc")
        step = tf.placeholder(tf.int64, [])
        manager = optim.ScheduledModifierManager.from_yaml(recipe)
        _, extras = manager.modifiers[0].create_ops(steps_per_epoch, step, session.graph)
        tensors = fetch(manager.modifiers[0], extras)
        values = [session.run(tensors, {step: g}) for g in range(7 * steps_per_epoch)]
    return {"recipe": recipe, "steps_per_epoch": steps_per_epoch, "values": values}


def record_schedules():
    updates, rates = [], []
    for steps_per_epoch in (4, 5, 13):
        for settings in PRUNERS:
            keys = "params: [fc/kernel], init_sparsity: 0.05, final_sparsity: 0.85, "
            keys += ", ".join(f"{key}: {value}" for key, value in settings.items())
            case = record_schedule(
                as_recipe([("GMPruning", keys)]),
                steps_per_epoch,
                lambda pruner, _: (pruner.update_ready, pruner.sparsity),
            )
            values = enumerate(case["values"])
            updates.append({**case, "values": [[g, float(s)] for g, (due, s) in values if due]})
        for modifiers in RATES:
            case = record_schedule(
                as_recipe(modifiers), steps_per_epoch, lambda _, extras: extras["learning_rate"]
            )
            rates.append({**case, "values": [float(rate) for rate in case["values"]]})
    (FIXTURES / "schedules.json").write_text(json.dumps({"updates": updates, "rates": rates}))


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    shutil.rmtree(str(FIXTURES), ignore_errors=True)
    for run_name, (run_optimizer, run_settings) in RUNS.items():
        record_run(run_name, run_optimizer, run_settings)
    record_ties()
    record_schedules()
