"""`torchport translate` beside tf2onnx, and against the size of the graph. All are whole processes.

The public models are the TensorFlow 1 graphs in $TORCHPORT_SHARED. tf2onnx has no way to fix a
tensor, so it takes those as inputs.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import PEERS, TF1_PYTHON, Sample, compare, run_process
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.types_pb2 import DT_FLOAT
from tensorboard.util.tensor_util import make_tensor_proto

PARTS = ("public", "bert", "scaling")
SIZES = (25_000, 50_000, 100_000, 200_000)
KINDS = {"frozen": "--graphdef", "meta": "--checkpoint", "saved_model": "--saved-model"}


def translate(path: Path, scratch: Path, *flags: str) -> Sample:
    shutil.rmtree(scratch / "port", ignore_errors=True)
    command = [sys.executable, "-m", "torchport", "translate", path, "-o", scratch / "port"]
    return run_process(*command, *flags)


def race(title: str, path: Path, case: dict[str, Any], scratch: Path, rounds: int) -> float | None:
    """Our time as a share of tf2onnx's, or None if that does not convert the model."""
    theirs = [TF1_PYTHON, "-m", "tf2onnx.convert", KINDS[case["kind"]], path, "--opset", "13"]
    theirs += ["--inputs", ",".join([*case["inputs"], *case["fixed"]])]
    theirs += ["--outputs", ",".join(case["outputs"]), "--output", scratch / "model.onnx"]
    flags = [f"--{key}={name}" for key in ("input", "output") for name in case[f"{key}s"]]
    flags += [f"--fix={name}={json.dumps(value)}" for name, value in case["fixed"].items()]

    def convert() -> Sample:
        try:
            return run_process(*theirs)
        except RuntimeError as error:
            raise NotImplementedError(str(error).strip().splitlines()[-1][:100]) from error

    ours = partial(translate, path, scratch, "--no-training", *flags)
    try:
        samples = compare(title, {"tf2onnx": convert, "torchport": ours}, rounds)
    except NotImplementedError as error:
        print(f"\n{title}: tf2onnx does not convert it ({error})")
        return None
    peer, own = (statistics.median(x.seconds for x in taken) for taken in samples.values())
    return own / peer


def public(scratch: Path, rounds: int, names: Sequence[str]) -> None:
    if not (shared := os.environ.get("TORCHPORT_SHARED")):
        print("Set TORCHPORT_SHARED to time the public models.")
        return
    ratios = {}
    for file in sorted(Path(shared, "graphs").glob("*/case.json")):
        case, name = json.loads(file.read_text()), file.parent.name
        is_wanted = case["tensorflow"] == 1 and (name in names or not names)
        if is_wanted and (ratio := race(name, file.parent / case["path"], case, scratch, rounds)):
            ratios[name] = ratio
    if ratios:
        worst = max(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(f"\n{len(ratios)} models: geometric mean {mean:.2f}, {worst} {ratios[worst]:.2f}")


def bert(scratch: Path, rounds: int) -> None:
    run_process(TF1_PYTHON, PEERS / "translation_graphs.py", scratch)
    path = scratch / "model.ckpt.meta"
    case = {"kind": "meta", "inputs": ["words:0"], "outputs": ["logits:0"], "fixed": {}}
    race("BERT-base's size, the network", path, case, scratch, rounds)
    whole = {"torchport": partial(translate, path, scratch, "--train-op=train")}
    compare("BERT-base's size, with training.py and Adam's slots", whole, rounds)


def residual_blocks(nodes: int) -> GraphDef:
    """A frozen chain of small dense blocks. TensorFlow would take minutes to build it."""
    graph, random = GraphDef(versions={"producer": 134}), np.random.default_rng(0)

    def add(op: str, name: str, *inputs: str) -> str:
        node = graph.node.add(name=name, op=op, input=inputs)
        node.attr["T" if inputs else "dtype"].type = DT_FLOAT
        return name

    def weight(name: str, *shape: int) -> str:
        add("Const", name)
        value = make_tensor_proto(random.normal(0, 0.01, shape).astype(np.float32))
        graph.node[-1].attr["value"].tensor.CopyFrom(value)
        return add("Identity", f"{name}/read", name)

    x = add("Placeholder", "x")
    graph.node[0].attr["shape"].shape.dim.add(size=-1)
    graph.node[0].attr["shape"].shape.dim.add(size=8)
    for block in (f"block_{index}" for index in range(nodes // 8)):
        y = add("MatMul", f"{block}/dense/MatMul", x, weight(f"{block}/dense/kernel", 8, 8))
        y = add("BiasAdd", f"{block}/dense/BiasAdd", y, weight(f"{block}/dense/bias", 8))
        x = add("Add", f"{block}/add", x, add("Tanh", f"{block}/Tanh", y))
    return graph


def scaling(scratch: Path, rounds: int, sizes: Sequence[int]) -> None:
    contenders = {}
    for nodes in (8, *sizes):
        path = scratch / f"chain-{nodes}.pb"
        path.write_bytes(residual_blocks(nodes).SerializeToString())
        contenders[f"{nodes:,} nodes"] = partial(translate, path, scratch)
    start, *others = compare("Chains of residual blocks", contenders, rounds).values()
    print("\nFor each node, beyond what the smallest graph takes")
    for nodes, samples in zip(sizes, others, strict=True):
        seconds = min(x.seconds for x in samples) - min(x.seconds for x in start)
        megabytes = (samples[0].peak_mb or 0) - (start[0].peak_mb or 0)
        print(
            f"  {nodes:>9,} nodes{seconds / nodes * 1e6:8.0f} µs{megabytes / nodes * 1024:8.1f} kB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", default=[], help="only these public models")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="numbers of nodes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for package in ("torchport", "compat"):  # as installing does, and has done for tf2onnx
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        if "public" in options.parts:
            public(Path(folder), options.rounds, options.models)
        if "bert" in options.parts:
            bert(Path(folder), options.rounds)
        if "scaling" in options.parts:
            scaling(Path(folder), options.rounds, options.sizes)


if __name__ == "__main__":
    main()
