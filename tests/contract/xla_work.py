"""What XLA did in each step, by torch-xla's own counters."""

from typing import NamedTuple

from tests.contract.entry import BATCH
from torchport.runtime import StepCallback

ROWS = 5 * BATCH  # a short batch would double the graphs to compile


class Step(NamedTuple):
    compiles: int
    runs: int
    reads: int  # transfers to the host, and operations that XLA left to the CPU


def count_work():
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    def calls(*names):
        return sum((metrics.metric_data(name) or [0])[0] for name in names)

    xla_model.wait_device_ops()
    fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
    reads = calls("TransferFromDeviceTime") + sum(map(metrics.counter_value, fallbacks))
    return calls("CompileTime"), calls("ExecuteTime", "ExecuteReplicatedTime"), reads


class Work(StepCallback):
    """`steps[n]` is all the work from the start of step n to the start of the next."""

    def __init__(self):
        self.steps, self._before = {}, None

    def on_train_start(self, trainer, module):
        self._before = None

    def on_step_start(self, trainer, module, step):
        now = count_work()
        if self._before is not None:
            self.steps[step] = Step(*(a - b for a, b in zip(now, self._before, strict=True)))
        self._before = now
