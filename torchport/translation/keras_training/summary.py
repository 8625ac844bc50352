"""A compiled model's training in words."""

from collections.abc import Iterator

from torchport.translation.keras_training.entries import Entry
from torchport.translation.keras_training.plan import KerasTraining
from torchport_compat.printing import counted, listed

_SIZES = {1: "abs({})", 2: "{} ** 2"}


def summarize_keras(plan: KerasTraining) -> Iterator[tuple[str, str]]:
    """Rows of a label and a text."""
    optimizer = plan.optimizer
    yield "step", f"{plan.step:,}"
    for output in plan.outputs:
        text = f"{output.kind} of {output.prediction.name}"
        text += ", from its logits" * (output.formula.tensor != output.prediction.tensor)
        text += ", masked" * (output.prediction.mask is not None)
        text += ", summed over the batch" * (output.reduction == "sum")
        yield "loss", text + f", times {output.weight:g}" * (output.weight != 1)
        if output.metrics:
            yield "  metrics", listed([metric.name for metric in output.metrics], 10)
    if plan.added:
        yield "added losses", listed([ref.node for ref in plan.added])
    for scale, power, own in plan.penalties:
        size = _SIZES[power].format("weight")
        yield "penalty", f"{scale:g} * sum({size}), for {counted(len(own), 'variable')}"
    for tensor, scale, power in plan.activities:
        yield "penalty", f"{scale:g} * sum({_SIZES[power].format('output')}), for {tensor.node}"
    settings = "".join(f", {key}={value}" for key, value in optimizer.settings.items())
    yield "optimizer", f"{optimizer.kind}{settings}, on {counted(len(plan.trained), 'variable')}"
    rate = optimizer.rate.kind if isinstance(optimizer.rate, Entry) else f"{optimizer.rate:g}"
    yield "  rate", rate + f" / (1 + {optimizer.decay:g} * step)" * bool(optimizer.decay)
    for clip in optimizer.clips:
        yield "gradients", f"clipped to a {clip.kind} of {clip.limit:g}"
    if plan.constraints:
        yield "constrained", listed(list(plan.constraints))
    if frozen := [name for name in plan.frozen if not name.endswith(("mean", "variance"))]:
        yield "frozen", listed(frozen)
    if optimizer.average is not None:
        yield "moving averages", f"with a momentum of {optimizer.average:g}"
