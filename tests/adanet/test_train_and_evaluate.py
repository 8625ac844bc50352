import pytest
from lightning.pytorch.callbacks import EarlyStopping

import torchport
from tests.front_ends.modules import X, Y, search
from tests.helpers.events import scalars
from tests.helpers.weights import assert_same_weights
from torchport import adanet

DATA = torchport.array_input_fn(X, Y, batch_size=8)


def estimator(folder=None, **options):
    settings = {**vars(search(steps=3)), **options}
    return adanet.Estimator(**settings, model_dir=folder, config={"seed": 0}, verbose=False)


@pytest.mark.parametrize("evaluator", [None, adanet.Evaluator(DATA, "loss", "maximize")])
def test_it_equals_training_and_then_evaluating(evaluator, tmp_path):
    run, plain = estimator(tmp_path, evaluator=evaluator), estimator(evaluator=evaluator)
    results = run.train_and_evaluate(DATA, DATA, max_steps=8, eval_every_n_steps=2)
    assert results == plain.train(DATA, max_steps=8).evaluate(DATA)
    assert (results["global_step"], results["iteration"]) == (8, 2)
    assert_same_weights(run.module, plain.module)
    assert sorted(scalars(tmp_path / "eval", "accuracy")) == [2, 4, 6, 8]


def test_early_stopping_counts_across_iterations():
    never_better = EarlyStopping("val_loss", min_delta=10, patience=3)
    results = estimator().train_and_evaluate(
        DATA, DATA, max_steps=30, eval_every_n_steps=2, hooks=[never_better]
    )
    assert results["global_step"] == 8
