"""Train small graphs in many ways, save each in mid-run, and record how TensorFlow goes on.

Each folder of the archive has a checkpoint with its graph, `case.json`, `train.npz` with the next
batches, their losses and the first output, and in `last/` the checkpoint after them. A case with
"refused" cannot be carried on, and names the node that is to blame. Given names, it records
only those.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import _training_idioms  # noqa: F401
import numpy as np
import tensorflow as tf
from _archive import pack
from _training_cases import CASES, Parts

TARGET = Path(__file__).resolve().parents[2] / "tests/fixtures/translation/training.tar.xz"
BEFORE, AFTER, BATCH = 3, 8, 8


def draw(placeholder, random):
    shape = [BATCH if size is None else size for size in placeholder.shape.as_list()]
    if not shape:  # a rate
        return np.float32(random.uniform(0.01, 0.2))
    if placeholder.dtype.is_integer:
        high = 12 if placeholder.op.name.endswith("words") else 3
        return random.randint(0, high, shape).astype(placeholder.dtype.as_numpy_dtype)
    return random.normal(size=shape).astype(placeholder.dtype.as_numpy_dtype)


def fetched_apart(session, tensors, feed):
    """Beside the update they would race it. What computing them assigns is taken back."""
    variables = tf.global_variables()
    values = session.run(variables)
    results = session.run(tensors, feed)
    for variable, value in zip(variables, values):
        variable.load(value, session)
    return results


def record(name, build, folder):
    tf.reset_default_graph()
    tf.set_random_seed(1)
    parts, random = Parts(), np.random.RandomState(0)
    train_op = build(parts)
    batches = [[draw(x, random) for x in parts.inputs] for _ in range(BEFORE + AFTER)]
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    folder.mkdir()
    saver = tf.train.Saver(save_relative_paths=True)
    os.chdir(folder)  # relative paths keep this machine out of the files
    with tf.Session(config=config) as session:
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        losses, outputs = [], []
        for step, batch in enumerate(batches):
            feed = {**dict(zip(parts.inputs, batch)), **parts.switches}
            if step == BEFORE:
                saver.save(session, "./model.ckpt")
            if step < BEFORE:
                session.run(parts.other_ops, feed)

            loss, output = fetched_apart(session, [parts.loss, parts.output], feed)
            losses.append(np.sum(loss))
            outputs.append(output)
            session.run(train_op, feed)
        saver.save(session, "./last/model.ckpt", write_meta_graph=False)
    assert np.isfinite(losses).all(), name
    arrays = {
        f"step{step}_in_{index}": value
        for step, batch in enumerate(batches[BEFORE:])
        for index, value in enumerate(batch)
    }
    np.savez("train.npz", losses=losses[BEFORE:], first_output=outputs[BEFORE], **arrays)
    case = {
        "inputs": [x.name for x in parts.inputs],
        "outputs": [parts.output.name],
        "loss": parts.loss.name,
        "train_op": train_op.name.partition(":")[0],
        "fixed": {x.name: value for x, value in parts.switches.items() if x.dtype != tf.bool},
        "refused": parts.refused,
    }
    Path("case.json").write_text(json.dumps(case))


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    root = Path(tempfile.mkdtemp())
    if sys.argv[1:]:
        shutil.unpack_archive(str(TARGET), str(root))
    for case_name in sys.argv[1:] or CASES:
        shutil.rmtree(root / case_name, ignore_errors=True)
        record(case_name, CASES[case_name], root / case_name)
    pack(root, TARGET)
