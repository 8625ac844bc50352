"""Choosing the inputs, outputs and training op that the user did not name."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Literal

from torchport.translation import edges
from torchport.translation.keras_training.plan import KerasTraining
from torchport.translation.reach import downstream
from torchport.translation.training.analysis import analyse, training_ops
from torchport.translation.training.plan import Training
from torchport_compat.errors import CheckpointError, ConfigError, TorchportError, printable, suggest
from torchport_compat.graph import Graph, Ref, Signature, TensorSpec
from torchport_compat.printing import first_lines, listed, shape_text, table

_MOST_CANDIDATES = 12
_ONLY_NETWORK = "Only the network was translated. "


@dataclass
class Choice:
    """The part of a graph to translate.

    Attributes:
        inputs: A whole training batch. `forward` takes those that the outputs need.
        outputs: What `forward` returns.
        fixed: Tensors that become constants.
        names: The keys that a signature has for tensors.
        training: What the training op does, or None.
        compiled: What training a Keras model does, or None.
        reasons: Why the "inputs", the "outputs" and the "training op" were chosen, unless named.
        notes: Why there is no training, and how to get it.
        warnings: Why a training op that was found cannot be carried over.
    """

    inputs: tuple[Ref, ...] = ()
    outputs: tuple[Ref, ...] = ()
    fixed: dict[Ref, Any] = field(default_factory=dict)
    names: dict[Ref, str] = field(default_factory=dict)
    training: Training | None = None
    compiled: KerasTraining | None = None
    reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def leave_training(self, error: Exception) -> None:
        """Go on without training that nobody asked for, and that failed."""
        self.training = self.compiled = None
        self.warnings.append(f"{_ONLY_NETWORK}{error}")


def choose(
    graph: Graph,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    train_op: str | Literal[False] | None = None,
    loss: str | None = None,
    signature: str | None = None,
    modes: Collection[str] = (),
    must_train: bool = False,
) -> Choice:
    """Resolve the names that were given, and choose the rest.

    The arguments are those of `translate`. `modes` are the placeholders, such as `is_training`,
    that are no inputs. Training that was not asked for is left out if it cannot be had.

    Raises:
        ConfigError: If a name is wrong, or a choice is not evident. It lists the candidates.
    """
    key, served = choose_signature(graph, signature)
    origin = "the Keras model's" if graph.keras else f"the signature {key!r}"
    specs = {**served.outputs, **served.inputs}
    choice = Choice(names={spec.ref: name for name, spec in specs.items()})

    def resolve(names: Iterable[str], keys: Mapping[str, TensorSpec]) -> tuple[Ref, ...]:
        names = [names] if isinstance(names, str) else names
        return tuple(keys[n].ref if n in keys else graph.tensor(str(n)) for n in names)

    choice.inputs = resolve(inputs or (), specs)
    choice.outputs = resolve(outputs or (), specs | served.outputs)
    choice.fixed = dict(zip(resolve(fixed or (), specs), (fixed or {}).values(), strict=True))
    if twice := [
        r for n, r in enumerate(choice.inputs) if r in (*choice.inputs[:n], *choice.fixed)
    ]:
        raise ConfigError(printable(f"{twice[0]} is given twice. Make it one input, or fix it."))
    is_asked = bool(train_op or loss or must_train)
    if train_op is not False:
        _choose_training(graph, choice, train_op, graph.tensor(loss) if loss else None, is_asked)

    def still_needed(targets: Iterable[Ref]) -> list[Ref]:
        found = edges.sources(graph, targets, {*choice.inputs, *choice.fixed})
        return [ref for ref in found if ref.node not in modes]

    training = choice.training
    for_training = [*training.results, *training.fed] if training else []
    if not inputs and served.inputs and (not outputs or graph.has_objects):
        offered = [s.ref for s in served.inputs.values() if s.ref.node not in modes]
        offered = [ref for ref in offered if ref not in choice.fixed]
        read = graph.needed(ref.node for ref in for_training)
        is_apart = training is not None and any(ref.node not in read for ref in offered)
        if is_apart and is_asked:
            served = Signature({}, {})
        else:
            choice.inputs, choice.reasons["inputs"] = tuple(offered), origin
        if training and is_apart and not is_asked:
            flag = _flag("train-op", training.op)
            _note_no_training(choice, f"reads other inputs than the signature. Give {flag}")
            for_training = []
    if not outputs and served.outputs:
        choice.outputs = tuple(dict.fromkeys(spec.ref for spec in served.outputs.values()))
        choice.reasons["outputs"] = origin
    elif not outputs:
        _choose_outputs(graph, choice, modes, bool(inputs))

    if not inputs:
        _choose_inputs(graph, choice, still_needed([*choice.outputs, *for_training]))
    elif training and (missing := still_needed(for_training)):
        flags = " ".join(_flag("input", ref) for ref in missing)
        if is_asked:
            raise ConfigError(
                f"Training needs more inputs than were given:\n{describe(graph, missing)}\n"
                + printable(f"Add {flags}, or give a value with --fix.")
            )
        _note_no_training(choice, f"needs more inputs. Add {flags}")
    return choice


def describe(graph: Graph, refs: Iterable[Ref], names: Mapping[Ref, str] | None = None) -> str:
    """A table of tensors with their types and shapes."""
    rows = [
        [str(spec.ref), spec.dtype or "", shape_text(spec.shape), (names or {}).get(spec.ref, "")]
        for spec in map(graph.spec, refs)
    ]
    return indent("\n".join(first_lines(table(rows).splitlines(), _MOST_CANDIDATES)), "  ")


def _flag(name: str, value: object) -> str:
    return f"--{name} {shlex.quote(str(value))}"


def _command(graph: Graph, flags: Iterable[str]) -> str:
    path = graph.path.parent if graph.format == "savedmodel" else graph.path
    return printable(f"  torchport translate {shlex.quote(str(path))} -o port {' '.join(flags)}")


def choose_signature(graph: Graph, key: str | None) -> tuple[str | None, Signature]:
    """The signature with this key, or else the usual one. It is empty if there is none."""
    signatures = graph.signatures
    if key is not None and key not in signatures:
        present = listed(list(map(repr, signatures)), 8) or "none"
        raise ConfigError(
            printable(
                f"{graph.path} has no signature {key!r}.{suggest(key, signatures)} "
                f"It has {present}."
            )
        )
    if key is None:
        usual = [name for name in ("predict", "serving_default") if name in signatures]
        # An Estimator's default signature parses Examples, where "predict" may take numbers.
        usual.sort(key=lambda name: (_takes_text(signatures[name]), name != "serving_default"))
        key = next(iter(usual or signatures), None)
    return key, signatures[key] if key else Signature({}, {})


def _takes_text(signature: Signature) -> bool:
    return any(spec.dtype == "string" for spec in signature.inputs.values())


def _note_no_training(choice: Choice, why: str) -> None:
    assert choice.training is not None
    choice.notes.append(f"The training op {choice.training.op!r} {why} to continue training.")
    choice.training = None


def _choose_training(
    graph: Graph, choice: Choice, op: str | None, loss: Ref | None, is_asked: bool
) -> None:
    def analysed(name: str) -> Training:
        return analyse(graph, name, loss=loss, inputs=choice.inputs, fixed=choice.fixed)

    if op:
        choice.training = analysed(graph.node(op).name)
        return
    ops = training_ops(graph)
    reason = "the only one"
    if loss and len(ops) > 1:
        minimizing = [name for name in ops if analysed(name).reported is None]
        ops, reason = minimizing or ops, "it minimizes the loss"
    if len(ops) == 1:
        try:
            choice.training, choice.reasons["training op"] = analysed(ops[0]), reason
        except TorchportError as error:
            if is_asked or isinstance(error, CheckpointError):
                raise
            choice.leave_training(error)
    elif ops:
        flags = listed([_flag("train-op", name) for name in ops], _MOST_CANDIDATES, " or ")
        advice = printable(
            f"There are {len(ops)} training ops. To continue training, give {flags}."
        )
        if is_asked:
            raise ConfigError(advice)
        choice.notes.append(advice)
    elif is_asked:
        raise ConfigError(
            printable(f"{graph.path} has no training op. Give the .meta file that training wrote.")
        )


def _choose_outputs(graph: Graph, choice: Choice, modes: Collection[str], has_inputs: bool) -> None:
    given = {*choice.inputs, *choice.fixed}

    def needs(refs: Iterable[Ref]) -> list[Ref]:
        return [ref for ref in edges.sources(graph, refs, given) if ref.node not in modes]

    if choice.training:
        losses = choice.training.losses
        data = [*choice.inputs, *needs(losses)]
        found = [ref for loss in losses for ref in edges.predictions(graph, loss, data)]
        if found and not (has_inputs and needs(found)):
            choice.outputs = tuple(dict.fromkeys(found))
            choice.reasons["outputs"] = "what the loss compares with the labels"
            return
    ends = edges.last_layers(graph) if choice.training or choice.notes or choice.warnings else []
    if choice.training and len(ends) == 1 and not (has_inputs and needs(ends)):
        choice.outputs, choice.reasons["outputs"] = tuple(ends), "its last layer"
        return
    found = edges.results(graph)
    absent = [ref.node for ref in needs(found)] if has_inputs else []
    unreachable = downstream(graph, absent, given={ref.node for ref in given})
    usable = [ref for ref in found if ref.node not in unreachable]
    is_frozen = not graph.variables  # freezing keeps only what the outputs need
    if (len(usable) == 1 and not choice.training and not choice.notes) or (usable and is_frozen):
        choice.outputs, choice.reasons["outputs"] = tuple(usable), "the ends of the graph"
        return
    found = [ref for ref in found if graph.spec(ref).shape != ()] or ([] if ends else found)
    found = list(dict.fromkeys([*ends, *found]))
    usable = [ref for ref in found if ref.node not in unreachable]
    lines = [printable(f"It is not clear what the outputs of {graph.path} are.")]
    if found:
        lines += ["These are where its networks and its computations end:", describe(graph, found)]
    if placeholders := needs(found):
        lines += ["They are computed from:", describe(graph, placeholders)]
    likeliest = min(
        (usable or found)[:_MOST_CANDIDATES],
        key=lambda ref: (edges.is_in_loss(ref), len(needs([ref]))),
        default="NAME",
    )
    flags = [_flag("output", likeliest), *(_flag("input", ref) for ref in choice.inputs)]
    flags += [_flag("train-op", choice.training.op)] if choice.training else []
    lines += ["Name any tensors with --output, as in:", _command(graph, flags), *choice.notes]
    lines += [warning.removeprefix(_ONLY_NETWORK) for warning in choice.warnings]
    raise ConfigError("\n".join(lines))


def _choose_inputs(graph: Graph, choice: Choice, needed: Sequence[Ref]) -> None:
    found = [*choice.inputs, *needed]
    reason = "the placeholders that are used"
    if pipelines := [graph.nodes[r.node] for r in needed if "Placeh" not in graph.nodes[r.node].op]:
        reason = "the outputs of the input pipeline"
        if not choice.inputs:  # a batch is what the pipeline gave, with what nothing reads
            whole = [
                Ref(node.name, index)
                for node in pipelines
                for index in range(len(graph.output_dtypes(node) or ()))
            ]
            found = [*(ref for ref in whole if ref not in choice.fixed), *found]
    rates = choice.training.fed if choice.training else ()
    choice.inputs = tuple(sorted(dict.fromkeys(found), key=lambda ref: ref in rates))
    if "inputs" not in choice.reasons:
        choice.reasons["inputs"] = reason
    elif needed:
        choice.reasons["inputs"] += ", and then what training reads"
    read = edges.sources(graph, choice.outputs, choice.fixed)
    if texts := [ref for ref in read if ref in choice.inputs and graph.spec(ref).dtype == "string"]:
        numbers = edges.first_numbers(graph, choice.outputs)
        flags = [_flag("input", ref) for ref in numbers[:_MOST_CANDIDATES]] or ["--input NAME"]
        raise ConfigError(
            printable(f"The input {texts[0]} holds strings, and PyTorch has no string tensors. ")
            + f"The first layers read:\n{describe(graph, numbers)}\n"
            + "Decode in your loader, and start from any tensor of numbers, as in:\n"
            + _command(graph, flags)
        )
