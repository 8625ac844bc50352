"""Laying a program out as a module: its methods, the functions beside it, and its members."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchport.translation.code import code, leaves
from torchport.translation.ir import FORWARD, Op, Program, Value, ordered
from torchport.translation.writing.blocks import gather_blocks
from torchport.translation.writing.inlining import compact
from torchport.translation.writing.naming import value_name
from torchport.translation.writing.paths import FEATURES, member_paths
from torchport.translation.writing.scheduling import Missing, Scheduler
from torchport.translation.writing.statements import Function, Local, Statement, members
from torchport.translation.writing.views import Homes, find_homes
from torchport_compat.graph import Ref

NETWORK = "self.network"  # where further functions find it


@dataclass(frozen=True)
class Network:
    """A program as statements.

    Attributes:
        methods: The module's own: `forward`, and maybe `features`.
        extras: The functions that use the module from outside.
        members: The module's attributes, in order.
        paths: The path in the module of each member, and of each member of its blocks.
        assigned: The variables that statements assign to.
    """

    methods: dict[str, Function]
    extras: dict[str, Function]
    members: list[Any]
    paths: dict[Any, str]
    homes: Homes
    assigned: set[Value]
    settings: list[Op]
    missing: list[Missing]


def needed_inputs(program: Program) -> dict[str, list[Ref]]:
    """The inputs that each function takes. One that calls the network takes the network's too."""
    needs = {
        key: set(ordered(value.op for value in results)) for key, results in program.results.items()
    }
    for key, shared in _shared_values(program).items():
        needs[key] |= needs[FORWARD] if shared else set()
    inputs = program.inputs.items()
    return {key: [ref for ref, value in inputs if value.op in ops] for key, ops in needs.items()}


def lay_out(
    program: Program,
    arguments: Mapping[str, Sequence[Ref]],
    input_names: Mapping[Ref, str],
    *,
    is_tidy: bool = True,
) -> Network:
    """Write each of the program's functions as statements, and name what they use.

    Unless it is to be tidy, each operation has a line of its own, and there are no blocks.
    """
    homes, outputs = find_homes(program.ops), program.results[FORWARD]
    missing: dict[Op, Missing] = {}

    def parameters(key: str) -> dict[Value, Local]:
        values = {program.inputs[ref]: input_names[ref] for ref in arguments[key]}
        return {value: Local(value, hint) for value, hint in values.items()}

    def schedule(given: Mapping[Value, Local], results: Sequence[Value]) -> list[Statement]:
        scheduler = Scheduler(given, program.positions, homes)
        body = scheduler.statements(results)
        missing.update((item.op, item) for item in scheduler.missing)
        return body

    shared = _shared_values(program)
    inner = [x for values in shared.values() for x in values if x not in outputs]
    exported = (*outputs, *dict.fromkeys(inner))
    given = parameters(FORWARD)
    main = Function([*given.values()], schedule(given, exported), (None,) * len(exported))
    methods = {FORWARD: main}
    if inner:
        methods = {FORWARD: _forward_over_features(parameters(FORWARD), outputs), FEATURES: main}

    extras = {}
    for key, values in shared.items():
        given, start = parameters(key), []
        own = list(given.values())
        if values:
            is_whole = any(value not in outputs for value in values)
            passed = [given[program.inputs[ref]] for ref in arguments[FORWARD]]
            targets = [Local(x, value_name(x)) for x in (exported if is_whole else outputs)]
            given |= {x.value: x for x in reversed(targets) if x.value in values and x.value}
            callee = f"{NETWORK}.{FEATURES}" if is_whole else NETWORK
            run = code(f"{callee}({', '.join(['{}'] * len(passed))})", *passed)
            start = [Statement("assign", tuple(targets), run, pinned=True)]
        results = program.results[key]
        extras[key] = Function(own, start + schedule(given, results), (None,) * len(results))

    if is_tidy:
        main.body = gather_blocks(main.body)
        for function in (main, *extras.values()):
            function.body = compact(function.body)
    own_members = members(main.body)
    inside = member_paths(own_members) if extras else {}
    used = members(statement for function in extras.values() for statement in function.body)
    own_members += [item for item in used if item not in inside]
    return Network(
        methods,
        extras,
        own_members,
        member_paths(own_members),
        homes,
        {op.inputs[0] for op in program.ops if op.kind == "Assign"},
        _settings(program),
        list(missing.values()),
    )


def _settings(program: Program) -> list[Op]:
    """Those that statements read, and those that layers are made with."""
    layers = (layer for op in program.ops for layer in op.attrs.get("layers", ()))
    given = (leaf for layer in layers for leaf in leaves(layer.constructor) if type(leaf) is Op)
    return list(dict.fromkeys(op for op in (*given, *program.ops) if op.kind == "Setting"))


def _shared_values(program: Program) -> dict[str, list[Value]]:
    """For each further function, the values that it takes from a run of the network."""
    if len(program.results) == 1:
        return {}
    outputs, active = program.results[FORWARD], set[Op]()
    for op in ordered(value.op for value in outputs):
        if any(x.kind == "Input" or x.op in active for x in op.inputs) or "Random" in op.kind:
            active.add(op)

    def is_shared(value: Value) -> bool:
        is_cheap = value.host or value.kind == "Transpose"
        is_cheap = is_cheap and value.kind not in ("While", "Code") and value not in outputs
        return value.op in active and not is_cheap

    shared = {}
    for key, results in program.results.items():
        if key != FORWARD:
            roots = (value.op for value in results if not is_shared(value))
            ops = ordered(roots, lambda op: [x.op for x in op.inputs if not is_shared(x)])
            read = (*(x for op in ops for x in op.inputs), *results)
            shared[key] = list(dict.fromkeys(filter(is_shared, read)))
    return shared


def _forward_over_features(given: Mapping[Value, Local], outputs: Sequence[Value]) -> Function:
    holes = ", ".join(["{}"] * len(given))
    chosen = 0 if len(outputs) == 1 else slice(len(outputs))
    value = code(f"self.{FEATURES}({holes})[{{}}]", *given.values(), chosen)
    return Function([*given.values()], [Statement("return", (), value)], (None,) * len(outputs))
