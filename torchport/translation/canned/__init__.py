"""From the graph of a canned estimator to a call of the class that has its name."""

from torchport.translation.canned.estimator import DRAFT_FILE, Draft, draft_estimator

__all__ = ["DRAFT_FILE", "Draft", "draft_estimator"]
