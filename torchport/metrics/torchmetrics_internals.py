"""Every private name of torchmetrics' that the project uses, with its reason."""

from torchmetrics import Metric

# Each update sets these, and `nn.Module.__setattr__` takes longer than a small metric's update.
UPDATE_BOOKKEEPING = ("_computed", "_update_count")


def count_update(metric: Metric) -> None:
    """`merge_state` weighs means by the count of updates, but does not add to it."""
    metric._update_count += 1
