"""The stages in a row: from a graph and a request to source and weights."""

import ast
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchport.translation import weights
from torchport.translation.building import construct, run_source
from torchport.translation.check import Check
from torchport.translation.checked import CHECKS, Lifted, lift_checked
from torchport.translation.examples import expected_shape
from torchport.translation.ir import FORWARD, Program, Request, Value
from torchport.translation.layers import Layer
from torchport.translation.lifting.context import Context
from torchport.translation.lifting.driver import LIFTS, STEPS
from torchport.translation.lifting.driver import lift as lift_layers
from torchport.translation.normalize import normalize
from torchport.translation.normalize.masks import remove_masks
from torchport.translation.writing.functions import Scope, function_tree
from torchport.translation.writing.inlining import compact
from torchport.translation.writing.inputs import name_inputs
from torchport.translation.writing.model_file import global_names, model_file
from torchport.translation.writing.network import NETWORK, Network, lay_out, needed_inputs
from torchport.translation.writing.scheduling import Missing, Scheduler, find_missing
from torchport.translation.writing.source import SourceFile, name
from torchport.translation.writing.statements import Function, Local
from torchport_compat.errors import TorchportError, printable
from torchport_compat.graph import Graph, Ref, Shape, TensorSpec
from torchport_compat.mapping.plan import MappingPlan, Match
from torchport_compat.mapping.rules import Rules, draft_map
from torchport_compat.printing import counted, listed, shape_text

STAGES = ("Normalizing", *STEPS, *CHECKS)


class MissingOpsError(TorchportError):
    """A graph has operations that cannot be translated."""


class LayerRow(NamedTuple):
    """One of the network's layers."""

    path: str
    constructor: str
    weights: int


@dataclass(eq=False)
class Translation:
    """A translated graph.

    Attributes:
        arguments: The inputs that `forward` and each further function take.
        input_names: What the source calls each input.
        shapes: What the declaration and the first layer say of each input's shape.
        masks: The mask of each pruned variable. The weights have it applied.
        check: What the self-check showed, or None if it was not asked for.
        is_saved_in_training: Whether the graph has its batch norms in training mode only.
    """

    graph: Graph
    request: Request
    program: Program
    network: Network
    arguments: Mapping[str, Sequence[Ref]]
    input_names: Mapping[Ref, str]
    shapes: Mapping[Ref, Shape]
    masks: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    check: Check | None = None
    is_saved_in_training: bool = False

    @property
    def specs(self) -> dict[Ref, TensorSpec]:
        """The type and the declared shape of each input and output."""
        outputs = zip(self.request.outputs, self.program.results[FORWARD], strict=True)
        values = {**dict(outputs), **self.program.inputs}
        return {ref: TensorSpec(ref, value.dtype, value.shape) for ref, value in values.items()}

    @property
    def parameters(self) -> list[tuple[str, str, Shape]]:
        """The name, the dtype and what is known of the shape of each argument of `forward`."""
        return [
            (self.input_names[ref], self.program.inputs[ref].dtype, self.shapes[ref])
            for ref in self.arguments[FORWARD]
        ]

    @property
    def missing(self) -> list[Missing]:
        """The operations that are left for the user to write."""
        return self.network.missing

    @cached_property
    def homes(self) -> dict[str, list[Match]]:
        """For each variable's node, the parameters and buffers that it fills."""
        return weights.find_matches(self.graph, self.network)

    @cached_property
    def updated(self) -> set[str]:
        """The variables that the generated code updates by itself."""
        layers = (member for member in self.network.paths if isinstance(member, Layer))
        assigned = {value.op.name for value in self.network.assigned}
        return assigned.union(*(layer.updates for layer in layers))

    @cached_property
    def rules(self) -> Rules:
        """The map with which the run's checkpoints load into the network."""
        return weights.make_rules(self.graph, self.network, self.masks)

    @cached_property
    def layers(self) -> list[LayerRow]:
        """The layers that have weights."""
        file, names, rows = SourceFile(""), global_names(self.network), []
        for layer, path in self.network.paths.items():
            if isinstance(layer, Layer) and layer.weights:
                values: Any = {part.value for parts in layer.weights.values() for part in parts}
                tree = file.expression(layer.constructor, lambda op: name(names[op]))
                rows.append(LayerRow(path, ast.unparse(tree), sum(prod(x.shape) for x in values)))
        return rows

    @property
    def weight_count(self) -> int:
        """How many numbers the variables and the stored constants hold."""
        values: Any = {source.value for _, source in weights.placements(self.network)}
        return sum(prod(value.shape) for value in values)

    def map_text(self) -> str:
        """`map.yaml`."""
        return draft_map(MappingPlan(), self.rules)

    def source(self) -> str:
        """`model.py`."""
        return self._file.text()

    def module(self) -> nn.Module:
        """A new network with its weights, in evaluation mode."""
        module = construct(self._namespace)
        weights.fill_from_checkpoint(module, self.network, self.graph, self.masks)
        return module.eval()

    def state(self) -> dict[str, Tensor]:
        """The network's `state_dict`."""
        return self.module().state_dict()

    def method(self, key: str, file: SourceFile, about: str = "") -> ast.FunctionDef:
        """One of the request's extras, as a method of an object that has a `network`."""
        names = global_names(self.network)
        scope = Scope(NETWORK, self.network.paths, names)
        tree = function_tree(self.network.extras[key], key, scope, file, about)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        file.imports.update(f"from model import {text}" for text in used & {*names.values()})
        return tree

    @cached_property
    def _namespace(self) -> dict[str, Any]:
        return run_source(self._file.plain_text())

    @cached_property
    def _file(self) -> SourceFile:
        takes = [
            _described(self.input_names[ref], self.program.inputs[ref])
            for ref in self.arguments[FORWARD]
        ]
        gives = [
            _described(self.request.names.get(ref, ref.node)[-60:], value)
            for ref, value in zip(self.request.outputs, self.program.results[FORWARD], strict=True)
        ]
        parts = [f"Takes {listed(takes, 20) or 'nothing'}.", f"Returns {listed(gives, 20)}."]
        about = (" " if sum(map(len, parts)) < 90 else "\n\n").join(parts)
        title = f"Translated by torchport from TensorFlow's {self.graph.path.name}."
        return model_file(self.network, title, about)


def translate_graph(
    graph: Graph,
    request: Request,
    *,
    allow_missing: bool = False,
    check: bool = True,
    lift: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
) -> Translation:
    """Translate the part of a graph that a request names.

    Args:
        graph: The graph.
        request: Its inputs, outputs and fixed tensors.
        allow_missing: Whether to leave a function to the user for each op that has no translation.
        check: Whether to test the layers against the plain translation.
        lift: Whether to look for layers at all.
        progress: Is told of each stage as it begins.

    Raises:
        MissingOpsError: If ops have no translation, unless that is allowed.
    """
    progress("Normalizing")
    program = normalize(graph, request)
    program, masks = (program, {}) if request.keeps_masks else remove_masks(graph, program)
    arguments, input_names = needed_inputs(program), name_inputs(graph, request, program)
    missing = find_missing(program)
    if missing and not allow_missing:
        raise _refusal(graph, missing)

    has_fixed_flag = any(graph.spec(ref).dtype == "bool" for ref in request.fixed)
    start = partial(Context, graph, program, has_fixed_flag, request.apart)
    if lift and check and not missing:
        lifted = lift_checked(start, weights.reader(graph, masks), input_names, progress)
    else:
        skipped = Check(None, reason="some ops are missing") if check and missing else None
        lifted = Lifted(start(), skipped, [])
        lift_layers(lifted.context, () if lift else LIFTS, progress)
    context, outcome, warnings, network = lifted
    if graph.keras and outcome:
        outcome = replace(outcome, claim="the source agrees with a layer-by-layer translation")
    network = network or lay_out(context.program, arguments, input_names)
    if network.missing and not allow_missing:
        raise _refusal(graph, network.missing)
    guessed, notes = _about_modes(network)
    notes += [*context.notes, *graph.training_mode.notes]
    if masks:
        notes.append(f"{counted(len(masks), 'pruned variable')} had masks, and keep their zeros.")
    warnings += [*program.warnings, *guessed, *_lost_in_training(graph, context)]
    warnings += graph.keras.warnings if graph.keras else ()
    return Translation(
        graph,
        request,
        context.program,
        network,
        arguments,
        input_names,
        {ref: expected_shape(program, value) for ref, value in program.inputs.items()},
        masks,
        notes,
        warnings,
        outcome,
        any(context.saved_modes.values()),
    )


def plain_function(
    graph: Graph, request: Request, title: str, file: SourceFile, about: str = ""
) -> ast.FunctionDef:
    """A function of all the request's inputs that needs no module, so no other variable."""
    program = normalize(graph, request)
    names = name_inputs(graph, request, program)
    given = {value: Local(value, names[ref]) for ref, value in program.inputs.items()}
    scheduler, results = Scheduler(given, program.positions, None), program.results[FORWARD]
    body = compact(scheduler.statements(results))
    if scheduler.missing:
        raise _refusal(graph, scheduler.missing)
    function = Function(list(given.values()), body, (None,) * len(results))
    return function_tree(function, title, Scope(), file, about)


def _about_modes(network: Network) -> tuple[list[str], list[str]]:
    """The warnings and the notes on placeholders that became the mode, or a setting."""
    names, warnings, notes = global_names(network), [], []
    for op in network.settings:
        start = f"{op.name} became {names[op]} = {op.attrs['value']} in model.py, for training."
        if op.attrs["is_guess"]:
            warnings.append(
                f"{start} That is a guess, since no file holds it: set it, or use --fix."
            )
        else:
            notes.append(f"{start} That is its default. If the run fed another value, set it.")
    return warnings, notes


def _lost_in_training(graph: Graph, context: Context) -> list[str]:
    """The warnings on what a graph for inference lacks, and no layer has taken on."""
    held = {
        source.value.op.name
        for layer in context.saved_modes
        for sources in layer.weights.values()
        for source in sources
    }
    lost = [name for name in graph.training_mode.dropouts if name not in held]
    warning = (
        f"In training, the cell of {listed(lost)} drops out, and its loop in model.py does not. "
        "Add that before you train."
    )
    return [*graph.training_mode.warnings, *[warning] * bool(lost)]


def _described(label: str, value: Value) -> str:
    kind = "" if value.dtype == "float32" else f" {value.dtype}"
    return f"{label}{kind} {shape_text(value.shape, '')}".rstrip()


def _refusal(graph: Graph, missing: Sequence[Missing]) -> MissingOpsError:
    groups = defaultdict(list)
    for op, reason in missing:
        groups[op.kind, reason].append(op.name[-100:])
    lines = [
        printable(f"  {kind[:80]}, {counted(len(nodes), 'node')}: {listed(nodes, 3)}")
        + printable(f" ({reason[:300]})" if reason else "")
        for (kind, reason), nodes in sorted(groups.items())
    ]
    return MissingOpsError(
        "\n".join(
            [
                printable(f"{graph.path} needs operations that have no translation:"),
                *lines,
                "If they read or prepare data, give a tensor after them with --input. Or pass "
                "--allow-missing, which leaves a function for you to write in place of each.",
            ]
        )
    )
