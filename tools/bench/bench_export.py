"""ONNX Runtime's latency on one thread: our export of a TensorFlow checkpoint against tf2onnx's."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from harness import PEERS, TF1_PYTHON, compare, run_process, time_calls
from torch.nn import ReLU, Sequential

from torchport import export_onnx, load_tf_checkpoint, nn

ROUNDS, SECONDS_PER_ROUND = 41, 0.03


def mlp() -> Sequential:
    return Sequential(nn.Dense(784, 256), ReLU(), nn.Dense(256, 128), ReLU(), nn.Dense(128, 10))


def convnet() -> Sequential:
    layers = []
    for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, "same"), nn.BatchNorm2d(after), ReLU()]
    return Sequential(*layers, nn.MaxPool2d(3, 2, "same"), nn.Flatten(), nn.Dense(1024, 10))


def lstm() -> Sequential:
    return Sequential(nn.RNN(nn.LSTMCell(32, 128, forget_bias=1.0)), nn.Dense(128, 10))


# The port, the shape of one example in TensorFlow's layout, and the options of the export
MODELS = [
    (mlp, (784,), {}),
    (convnet, (32, 32, 3), {"channels_last": True}),
    (lstm, (50, 32), {"dynamic_axes": {"x:0": [1]}}),
]


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def race(title: str, files: dict[str, Path], x: np.ndarray) -> None:
    runs = {name: partial(open_session(path).run, None, {"x:0": x}) for name, path in files.items()}
    np.testing.assert_allclose(runs["torchport"](), runs["tf2onnx"](), atol=1e-4)
    calls = 1 + int(SECONDS_PER_ROUND / time_calls(runs["tf2onnx"], 10).seconds)
    compare(title, {name: partial(time_calls, run, calls) for name, run in runs.items()}, ROUNDS)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_process(TF1_PYTHON, PEERS / "onnx_models.py", folder)
        for build, shape, options in MODELS:
            name, net, example = build.__name__, build(), torch.rand(1, *shape)
            example = example.movedim(-1, 1) if "channels_last" in options else example
            load_tf_checkpoint(net, Path(folder, f"{name}.ckpt"), example_inputs=(example,))
            files = {tool: Path(folder, f"{name}-{tool}.onnx") for tool in ("tf2onnx", "torchport")}
            export_onnx(net, files["torchport"], (example,), input_names=["x:0"], **options)
            for batch in (1, 64):
                race(f"{name}, batch {batch}", files, torch.rand(batch, *shape).numpy())


if __name__ == "__main__":
    main()
