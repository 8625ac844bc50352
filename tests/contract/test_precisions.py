"""Each of Lightning's precisions trains, resumes and exports, or is refused with the reason."""

import numpy as np
import pytest

from tests.helpers.weights import assert_same_weights, weights
from torchport_compat.errors import ConfigError

RARER = [pytest.param(name, marks=pytest.mark.slow) for name in ("64-true", "bf16-true", "16-true")]


# On a CPU, Lightning turns "16-mixed" into "bf16-mixed".
@pytest.mark.parametrize("precision", ["bf16-mixed", *RARER])
def test_it_trains_resumes_and_exports(entry, precision, tmp_path):
    def train(folder, step):
        run = entry.open(folder, dropout=0.2, precision=precision)
        return run.train(entry.loader(shuffle=True), max_steps=step)

    try:
        train(tmp_path, 3)
    except ConfigError as refusal:
        if precision == "16-true" and "is 0 in float16" in str(refusal):
            return
        raise
    resumed = train(tmp_path, 8)
    trained = weights(resumed.module)
    assert_same_weights(trained, weights(train(None, 8).module))
    assert np.isfinite(resumed.evaluate(entry.loader())["loss"])
    assert len(list(resumed.predict(entry.loader()))) == len(entry.examples()[0])
    resumed.export(tmp_path / "model.onnx", entry.loader())
    assert_same_weights(weights(resumed.module), trained)


@pytest.mark.parametrize("precision", ["transformer-engine", "8"])
def test_the_others_are_refused(entry, precision):
    with pytest.raises(ConfigError, match="precision"):
        entry.open(precision=precision).train(entry.loader(), max_steps=1)
