"""What a translation chose, made and checked."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any, Self

from torchport.translation.comparison import YOUR_BATCH, comparison_commands
from torchport.translation.ir import FORWARD
from torchport.translation.keras_training.plan import KerasTraining
from torchport.translation.keras_training.summary import summarize_keras
from torchport.translation.pipeline import LayerRow, Translation
from torchport.translation.training.plan import Training
from torchport.translation.training.summary import summarize
from torchport.translation.writing.model_file import global_names
from torchport_compat.errors import printable
from torchport_compat.graph import TensorSpec
from torchport_compat.printing import counted, first_lines, listed, shape_text, table

_MOST_LAYERS = 40


@dataclass
class TranslationReport:
    """The result of `translate`. `str()` gives it as text.

    Attributes:
        path: The graph's file.
        folder: What was written.
        inputs: A whole batch, in order.
        arguments: Those of the inputs that `forward` takes.
        outputs: What `forward` returns.
        reasons: Why the "inputs" and the "outputs" were chosen, unless they were named.
        layers: The path, the constructor and the number of weights of each layer.
        weights: How many numbers all variables hold, in layers or not.
        check: What the self-check showed, or None if it was switched off.
        missing: The functions of `model.py` that are left to write.
        comparison: The commands that compare the network with TensorFlow, each as its words.
        training: What `training.py` does, if there is one.
        training_recording: The words of the recorder's command that takes training steps too.
    """

    path: Path
    folder: Path
    inputs: list[TensorSpec]
    arguments: list[TensorSpec]
    outputs: list[TensorSpec]
    reasons: Mapping[str, str]
    layers: list[LayerRow]
    weights: int
    check: Any
    missing: list[str]
    comparison: list[list[Any]]
    training: Training | KerasTraining | None = None
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    training_recording: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, translation: Translation, folder: Path, reasons: Mapping[str, str]) -> Self:
        """The report on a translation's network."""
        specs, names = translation.specs, global_names(translation.network)
        return cls(
            translation.graph.path,
            folder,
            [specs[ref] for ref in translation.request.inputs],
            [specs[ref] for ref in translation.arguments[FORWARD]],
            [specs[ref] for ref in translation.request.outputs],
            reasons,
            translation.layers,
            translation.weight_count,
            translation.check,
            [names[op] for op, _ in translation.missing],
            comparison_commands(translation, folder),
            notes=list(translation.notes),
            warnings=list(translation.warnings),
        )

    def __str__(self) -> str:
        checks = "This has not been compared with TensorFlow itself. `torchport verify` does that."
        return "\n\n".join([self.summary(), checks, self._next_steps()])

    def summary(self) -> str:
        """What was chosen, made and checked, without the commands to run next."""
        lines = [printable(f"Translated {self.path} into {self.folder}: {', '.join(self.files)}.")]
        for key, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            reason = f" ({self.reasons[key]})" if key in self.reasons else ""
            rows = [self._row(spec, is_input=key == "inputs") for spec in specs]
            lines += [
                "",
                printable(f"{key.capitalize()}{reason}:"),
                indent(table(rows) or "none", "  "),
            ]
        if self.layers:
            share = sum(layer.weights for layer in self.layers) / max(self.weights, 1)
            rows = [[x.path, x.constructor, f"{x.weights:,}"] for x in self.layers]
            shown = first_lines(table(rows, right=[2]).splitlines(), _MOST_LAYERS)
            heading = (
                f"{counted(len(rows), 'layer')}, with {share:.1%} of the {self.weights:,} weights:"
            )
            lines += ["", heading, *(f"  {line}" for line in shown)]
        if isinstance(self.training, KerasTraining):
            lines += ["", "Training, as it was compiled:"]
            lines.append(indent(table(list(summarize_keras(self.training))), "  "))
        elif self.training:
            reason = f" ({self.reasons['training op']})" if "training op" in self.reasons else ""
            lines += ["", printable(f"Training op {self.training.op}{reason}:")]
            lines.append(indent(table(list(summarize(self.training))), "  "))
        lines += ["", str(self.check or "The self-check was switched off.")]
        if self.missing:
            lines.append(f"Left for you to write in model.py: {listed(self.missing, 10)}.")
        return "\n".join([*lines, *map(printable, self.notes)])

    def _next_steps(self) -> str:
        steps: dict[str, list[list[Any]]] = {}
        if self.comparison:
            advice = "To compare, run these commands. The second one needs TensorFlow"
            if any(YOUR_BATCH in words for words in self.comparison):
                advice += ", and a few real examples that you saved with numpy.savez"
            steps[f"{advice}."] = self.comparison
        if self.comparison and self.training_recording:
            advice = (
                "To compare the next losses too, set any dropout in model.py to 0, save some "
                "examples with numpy.savez, and record like this instead:"
            )
            steps[advice] = [self.training_recording]
        if self.training:
            advice = (
                "To continue training, fit `training.load()` with any Trainer, or add your data "
                "and run:"
            )
            steps[advice] = [["torchport", "fit", "-c", self.folder / "fit.yaml"]]
        steps["To export the network as ONNX:"] = [
            ["torchport", "export", self.folder, "-o", "model.onnx"]
        ]
        return "\n".join(
            printable(line)
            for advice, commands in steps.items()
            for line in [advice, *(f"  {shlex.join(map(str, words))}" for words in commands)]
        )

    def _row(self, spec: TensorSpec, *, is_input: bool) -> list[str]:
        use = "not needed by forward" if is_input and spec not in self.arguments else ""
        return [str(spec.ref), spec.dtype or "", shape_text(spec.shape), use]
