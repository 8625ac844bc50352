"""Translated public models beside TensorFlow on the same graph, and their ONNX beside tf2onnx's.

The models are those in $TORCHPORT_SHARED/graphs, on their recorded inputs. Each contender is first
held to TensorFlow's recorded outputs or loss.
"""

import argparse
import json
import logging
import os
import runpy
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import onnxruntime
import torch
from harness import PEERS, TF1_PYTHON, TF2_PYTHON

import torchport
from torchport.export import ExportError
from torchport.runtime import StepCallback
from torchport.runtime.allocator import keep_freed_memory
from torchport.translated import import_training

PARTS = {
    "inference": "Inference, beside TensorFlow",
    "training": "A training step, beside TensorFlow's",
    "onnx": "ONNX Runtime's latency, beside that of tf2onnx's export",
}
SHORTEST = 1e-3  # TensorFlow's seconds, below which a ratio says more about Python than the model
WARM_UP = 3

Timer = Callable[[int], float]  # from a number of calls to the seconds that each took


class PeerCrashError(RuntimeError):
    """A signal ended TensorFlow, as oneDNN's faults do on some processors."""


class Peer:
    """A process with TensorFlow in it: see peers/public_models.py."""

    def __init__(self, process: subprocess.Popen[str], log: Any) -> None:
        self.process, self.log = process, log

    def ask(self, *request: object) -> Any:
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            if (status := self.process.wait()) < 0:
                raise PeerCrashError(f"TensorFlow crashes: {signal.strsignal(-status)}")
            self.log.seek(0)
            raise RuntimeError(f"TensorFlow failed at {request}:\n{self.log.read()[-3000:]}")
        return json.loads(answer)


@contextmanager
def started(python: Path, threads: int) -> Iterator[Peer]:
    command = [python, PEERS / "public_models.py", str(threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log, **pipes) as run:
        yield Peer(run, log)


@dataclass
class Model:
    """A public model, the folder of what was made from it, and how to time it."""

    source: Path
    cache: Path
    peer: Peer
    options: argparse.Namespace

    def __post_init__(self) -> None:
        self.case = json.loads((self.source / "case.json").read_text())

    def arrays(self, file: str | Path, prefix: str) -> list[np.ndarray]:
        with np.load(self.source / file) as recorded:
            count = sum(key.startswith(prefix) for key in recorded)
            return [recorded[f"{prefix}{index}"] for index in range(count)]

    def check(self, outputs: Sequence[Any]) -> None:
        for output, expected in zip(outputs, self.arrays("io.npz", "b_out_"), strict=True):
            limit = 1e-4 * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(output, expected, rtol=0, atol=limit)

    def network(self) -> tuple[torch.nn.Module, list[int]]:
        """The translation, and which of the recorded inputs it takes."""
        port, places = self.cache / "network", self.cache / "network/places.json"
        if not places.exists():
            names = {key: self.case.get(key) for key in ("inputs", "outputs", "fixed", "signature")}
            path = self.source / self.case["path"]
            report = torchport.translate(path, port, train_op=False, overwrite=True, **names)
            places.write_text(json.dumps([report.inputs.index(x) for x in report.arguments]))
        return runpy.run_path(str(port / "model.py"))["load"](), json.loads(places.read_text())

    def timer(self, function: Callable[[], object]) -> Timer:
        def timed(calls: int) -> float:
            start = self.now()
            for _ in range(calls):
                function()
            return (self.now() - start) / calls

        return timed

    def now(self) -> float:
        return getattr(time, self.options.clock)()

    def tensorflow(self, train: bool = False) -> Timer:
        self.peer.ask("load", self.source, train)
        return lambda calls: self.peer.ask("time", calls, self.options.clock)

    def race(self, timers: Mapping[str, Timer]) -> dict[str, float]:
        """Each contender's median over the rounds. The first sets the number of calls."""
        for timer in timers.values():
            timer(WARM_UP)
        calls = max(3, int(self.options.seconds / next(iter(timers.values()))(WARM_UP)))
        rounds = [[timer(calls) for timer in timers.values()] for _ in range(self.options.rounds)]
        return dict(zip(timers, np.median(rounds, axis=0), strict=True))


def inference(model: Model) -> dict[str, float]:
    net, places = model.network()
    inputs = [torch.from_numpy(model.arrays("io.npz", "b_in_")[place]) for place in places]
    with torch.inference_mode():
        outputs = net(*inputs)
        model.check(outputs if isinstance(outputs, tuple) else [outputs])
        ours = model.timer(partial(net, *inputs))
        return model.race({"TensorFlow": model.tensorflow(), "torchport": ours})


def training(model: Model) -> dict[str, float] | None:
    """The times of a step, or None for a model that was saved without its training."""
    port, is_keras = model.cache / "training", model.case["kind"] == "keras"
    if not (train := model.case.get("train")) and not is_keras:
        return None
    if not port.exists():
        names = {}
        if train:
            names = {key: train[key] for key in ("inputs", "loss", "fixed")}
            names |= {"outputs": model.case["outputs"], "train_op": train["op"]}
        torchport.translate(model.source / model.case["path"], port, **names)
    if not (port / "training.py").exists():
        return None
    theirs, load = model.tensorflow(train=True), import_training(port).load
    recording = (model.cache if is_keras else model.source) / "train.npz"
    loss = model.peer.ask("record", recording) if is_keras else np.load(recording)["losses"][0]
    batch = tuple(map(torch.from_numpy, model.arrays(recording, "step0_in_")))
    if is_keras:  # it trains with dropout, so only its evaluation can be compared
        np.testing.assert_allclose(load().eval().evaluate_batch(batch)["loss"].item(), loss, 1e-4)

    class Clock(StepCallback):
        def __init__(self) -> None:
            self.times: list[float] = []

        def on_step_end(self, trainer: Any, module: Any, step: int) -> None:
            if not self.times and not is_keras:
                np.testing.assert_allclose(float(module.last_loss), loss, rtol=1e-4)
            self.times.append(model.now())

    def estimator(clock: Clock, steps: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            run = torchport.Estimator(load(), folder, {"threads": model.options.threads})
            run.train(lambda: [batch] * steps, [clock], steps)

    def trainer(clock: Clock, steps: int) -> None:
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        run = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=[clock], **dict.fromkeys(off, False)
        )
        run.fit(load(), torch.utils.data.DataLoader([batch] * steps, batch_size=None))

    def timed(fit: Callable[[Clock, int], None], calls: int) -> float:
        clock = Clock()
        fit(clock, 2 + calls)
        return (clock.times[-1] - clock.times[1]) / calls

    ours = {"Estimator": partial(timed, estimator), "stock Trainer": partial(timed, trainer)}
    return model.race({"TensorFlow": theirs, **ours})


def onnx(model: Model) -> dict[str, float] | str:
    """The two latencies, or why there is nothing to compare."""
    theirs, ours = model.cache / "tf2onnx.onnx", model.cache / "torchport.onnx"
    refusal = theirs.with_suffix(".txt")
    (net, places), (a, b) = model.network(), (model.arrays("io.npz", f"{x}_in_") for x in "ab")
    feed = dict(zip(signature(net.forward).parameters, (b[n] for n in places), strict=True))
    if not ours.exists():
        free = [np.flatnonzero(np.not_equal(a[n].shape, b[n].shape)).tolist() for n in places]
        axes = dict(zip(feed, free, strict=True))
        try:
            torchport.export_onnx(net, ours, tuple(a[n] for n in places), axes, dynamic_batch=False)
        except ExportError as error:
            return f"torchport refuses: {error}"
    if not (theirs.exists() or refusal.exists()):
        model.tensorflow()
        if reason := model.peer.ask("export", theirs):
            refusal.write_text(reason)
    if refusal.exists():
        return f"tf2onnx fails: {refusal.read_text()}"

    def opened(path: Path, feed: dict[str, np.ndarray]) -> Timer:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = model.options.threads, 4
        session = onnxruntime.InferenceSession(path, options)
        # A stateful model's states are further inputs and outputs.
        feed = {
            x.name: feed[x.name] if x.name in feed else np.zeros(x.shape, np.float32)
            for x in session.get_inputs()
        }
        if not model.case.get("stateful"):
            # Where tf2onnx keeps a dropout of rate 0, its first run doubles a value by rounding.
            model.check([session.run(None, feed) for _ in range(WARM_UP)][-1])
        return model.timer(partial(session.run, None, feed))

    timer = opened(ours, feed)
    try:
        given = {f"given_{n}{end}": x for n, x in enumerate(b) for end in ("", ":0")}
        peer = opened(theirs, given)
    except Exception as error:
        return f"tf2onnx's file is wrong: {error}"
    return model.race({"tf2onnx": peer, "torchport": timer})


JOBS = {"inference": inference, "training": training, "onnx": onnx}


def describe(times: Mapping[str, float] | str) -> str:
    if isinstance(times, str):
        return " ".join(times.split())[:74]
    peer = next(iter(times.values()))
    cells = [f"{seconds * 1000:>9.3f} ms" for seconds in times.values()]
    return "".join(cells + [f"{seconds / peer:>8.2f}" for seconds in list(times.values())[1:]])


def summarize(title: str, results: Mapping[str, Mapping[str, float]]) -> None:
    if not results:
        return
    peer, *contenders = next(iter(results.values()))
    print(f"\n{title}, on the {len(results)} models that take TensorFlow 1 ms or more")
    for contender in contenders:
        ratios = {name: times[contender] / times[peer] for name, times in results.items()}
        worst = max(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(f"  {contender}: geometric mean {mean:.2f}, at most {ratios[worst]:.2f} ({worst})")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", default=[], help="only these")
    parser.add_argument("--cache", type=Path, help="a folder that keeps translations and exports")
    parser.add_argument("--renew", action="store_true", help="make torchport's anew")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.15, help="of the peer in each round")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--keep-freed-memory", action="store_true", help="as RunConfig's setting")
    clocks = ("perf_counter", "process_time")
    parser.add_argument("--clock", choices=clocks, default=clocks[0], help="wall or CPU time")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if not (shared := os.environ.get("TORCHPORT_SHARED")):
        print("Set TORCHPORT_SHARED to time the public models.")
        return
    torch.set_num_threads(options.threads)
    if options.keep_freed_memory:
        keep_freed_memory()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)  # each Trainer introduces itself
    results: dict[str, dict[str, dict[str, float]]] = {part: {} for part in options.parts}
    print(f"{'':<32}the peer's time, torchport's, and their ratio")
    with ExitStack() as stack:
        cache = options.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers: dict[int, Peer] = {}
        for file in sorted(Path(shared, "graphs").glob("*/case.json")):
            name, major = file.parent.name, json.loads(file.read_text())["tensorflow"]
            if options.models and name not in options.models:
                continue
            if options.renew:
                (cache / name / "torchport.onnx").unlink(missing_ok=True)
                for port in ("network", "training"):
                    shutil.rmtree(cache / name / port, ignore_errors=True)
            (cache / name).mkdir(parents=True, exist_ok=True)
            for part in options.parts:
                if major not in peers:
                    python = TF1_PYTHON if major == 1 else TF2_PYTHON
                    peers[major] = stack.enter_context(started(python, options.threads))
                model = Model(file.parent, cache / name, peers[major], options)
                try:
                    times = JOBS[part](model)
                except PeerCrashError as error:
                    times = str(error)
                    del peers[major]
                if times is None:
                    continue
                print(f"{name:<22}{part:<10}{describe(times)}", flush=True)
                if not isinstance(times, str) and counts(model, times):
                    results[part][name] = times
    for part, found in results.items():
        summarize(PARTS[part], found)


def counts(model: Model, times: Mapping[str, float]) -> bool:
    """Whether TensorFlow takes long enough over this job for it to enter the means."""
    seconds = times.get("TensorFlow") or model.race({"": model.tensorflow()})[""]
    return seconds >= SHORTEST


if __name__ == "__main__":
    main()
