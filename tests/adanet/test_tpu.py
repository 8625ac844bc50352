"""`TPUEstimator` on two XLA devices. SPMD lasts for a whole process, so it gets one of its own."""

import subprocess
import sys

import pytest
import torch

from tests.adanet.searches import (
    HELD_OUT,
    TRAIN,
    Built,
    Net,
    always,
    assert_same_ensemble,
    batches,
    logits_of,
    search,
)
from torchport import adanet


def compare_with_the_cpu(folder):
    calls = set()

    class Watched(Net):
        def forward(self, features):
            calls.add((features.device.type, self.training, len(features)))
            return super().forward(features)

    def rows(chosen):
        return lambda params: batches(chosen, batch_size=params["batch_size"])()

    def make(**options):
        return search(
            generator=always(*(Built(n, lambda: Watched(torch.nn.Linear(6, 3))) for n in "ab")),
            kind=adanet.TPUEstimator,
            train_batch_size=16,
            eval_batch_size=8,
            evaluator=adanet.Evaluator(rows(HELD_OUT)),
            force_grow=True,
            **options,
        )

    tpu = make(folder=folder, config={"devices": 2, "seed": 0, "log_step_count_steps": 2})
    tpu.train(rows(TRAIN), steps=6).train(rows(TRAIN), steps=2)
    building, selecting = ("cpu", False, 2), ("cpu", False, 8)
    assert calls == {building, selecting, ("xla", True, 16), ("xla", False, 16)}
    calls.clear()
    logits, metrics = logits_of(tpu), tpu.evaluate(rows(HELD_OUT))
    assert calls == {("cpu", False, 32), ("xla", False, 8)}

    cpu = make(use_tpu=False, config={"seed": 0}).train(rows(TRAIN), steps=8)
    assert_same_ensemble(tpu, cpu, atol=1e-5)
    assert logits == pytest.approx(logits_of(cpu), abs=1e-5)
    assert metrics == pytest.approx(cpu.evaluate(rows(HELD_OUT)), abs=1e-5)


@pytest.mark.xla
def test_it_trains_and_evaluates_on_shards_and_selects_and_predicts_on_the_cpu(tmp_path, request):
    command = [sys.executable, "-m", "tests.adanet.test_tpu", tmp_path]
    subprocess.run(command, cwd=request.config.rootpath, check=True)
    assert (tmp_path / "architecture-1.json").exists()


if __name__ == "__main__":
    compare_with_the_cpu(sys.argv[1])
