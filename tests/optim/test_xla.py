import os

import pytest
from torch.nn import Parameter

from tests.optim.recorded import CASES, START, drift, gradient, make_optimizer

pytestmark = pytest.mark.xla
os.environ.setdefault("PJRT_DEVICE", "CPU")


@pytest.mark.parametrize("case", CASES)
def test_follows_tensorflow_in_one_graph_with_no_reads_by_the_host(case):
    import torch_xla
    from torch_xla.debug import metrics

    weight = Parameter(START.to(torch_xla.device()))
    optimizer = make_optimizer(case, [weight])

    def run(steps, rate=None):
        for step in steps:
            weight.grad = gradient("dense", step).to(weight.device)
            if rate is not None:
                optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            torch_xla.sync(wait=True)

    run(range(2))  # the first graph also fills the slots
    metrics.clear_all()
    run(range(2, 100))
    assert metrics.metric_data("TransferFromDeviceTime") is None
    assert drift(weight, case) < 1e-4
    run([0], rate=1.0)  # XLA treats 0 and 1 specially
    if "ftrl" not in case:  # which does nothing at all at a rate of zero
        run([0], rate=0.0)

    assert metrics.metric_data("ExecuteTime")[0] >= 99
    assert metrics.metric_data("CompileTime") is None
    assert [name for name in metrics.counter_names() if name.startswith("aten::")] == []
