"""From a graph to a program: cut, inlined, folded, and with structured control flow.

Importing a file of rules enters them in the builder's table.
"""

from collections.abc import Mapping, Sequence

from torchport.translation.ir import FORWARD, Program, Request, Value
from torchport.translation.normalize import (  # noqa: F401
    algebra,
    dropout,
    leaves,
    lists,
    quantized,
    sizes,
    unsigned,
)
from torchport.translation.normalize.builder import build
from torchport.translation.normalize.importer import Importer, Shared
from torchport.translation.normalize.in_order import OrderedImporter
from torchport.translation.normalize.modes import PLACEHOLDERS
from torchport.translation.normalize.tidying import (
    copy_shared_lists,
    merge_twins,
    stored_constants,
    tidy_loops,
)
from torchport_compat.errors import CheckpointError, ConfigError, printable
from torchport_compat.graph import Graph, Ref, Shape, limits
from torchport_compat.printing import listed

__all__ = ["build", "normalize"]


def normalize(graph: Graph, request: Request) -> Program:
    """The part of `graph` that the request asks for, with no op that only TensorFlow needs.

    Raises:
        ConfigError: If it needs a placeholder that is neither an input nor fixed.
        CheckpointError: If the graph is malformed, or past a limit.
    """
    fixed = {ref: leaves.fixed_value(graph, ref, value) for ref, value in request.fixed.items()}
    inputs = leaves.given_inputs(graph, request, _shapes_at_the_cut(graph, request))
    wanted = {FORWARD: request.outputs, **request.extras}
    targets = [ref for refs in wanted.values() for ref in refs]
    imported, shared = _imported(graph, inputs | fixed, targets, request.carried)
    values = iter(imported)
    results = {key: tuple(next(values) for _ in refs) for key, refs in wanted.items()}
    program = Program(inputs, results, shared.positions, _gradient_warnings(shared))
    program = merge_twins(tidy_loops(program))
    if graph.has_objects:
        program = stored_constants(copy_shared_lists(program))
    if unfed := [f"{op.name}:0" for op in program.ops if op.kind in PLACEHOLDERS]:
        raise ConfigError(
            printable(
                f"The outputs also need {listed(unfed, 10)}. Add each to the inputs (--input), or "
                "give it a value (--fix NAME=VALUE)."
            )
        )
    _refuse_huge_constants(graph, program)
    return program


def _imported(
    graph: Graph, given: Mapping[Ref, Value], targets: Sequence[Ref], carried: frozenset[str]
) -> tuple[list[Value], Shared]:
    """Import the targets, and again for as long as that finds sizes which change in a loop."""
    importer = OrderedImporter if graph.has_objects else Importer
    positions = {name: position for position, name in enumerate(graph.nodes)}
    shared = Shared(graph, positions, carried=carried)
    while True:
        values = importer(shared, graph.nodes, given).run(targets)
        if not shared.is_outdated:
            return values, shared
        # The count carries over, so that its limit also bounds the number of tries.
        shared = Shared(
            graph,
            positions,
            imported=shared.imported,
            carried=carried,
            invariants=shared.invariants,
        )


def _refuse_huge_constants(graph: Graph, program: Program) -> None:
    """One stored number can stand for a whole tensor, so a small file can ask for any amount."""
    arrays = (
        op.attrs.get("frozen", op.outputs[0].const)
        for op in program.ops
        if op.kind in ("Const", "Variable")
    )
    total = sum(array.nbytes for array in arrays if array is not None)
    if total > limits.MAX_CONSTANT_BYTES:
        raise CheckpointError(
            printable(
                f"Cannot translate {graph.path}: its constants come to {total:,} bytes, over the "
                f"limit of {limits.MAX_CONSTANT_BYTES:,}. Choose a part with --input and --output."
            )
        )


def _shapes_at_the_cut(graph: Graph, request: Request) -> Mapping[Ref, Shape]:
    """Infer the shapes of inputs that lie inside the graph, from what comes before them."""
    inner = [
        ref
        for ref in request.inputs
        if graph.spec(ref).shape is None and graph.nodes[ref.node].inputs
    ]
    if not inner:
        return {}
    placeholders = [Ref(node.name) for node in graph.nodes.values() if node.op == "Placeholder"]
    given = leaves.given_inputs(graph, Request(placeholders, ()), {})
    values, _ = _imported(graph, given, inner, frozenset())
    return {ref: value.shape for ref, value in zip(inner, values, strict=True)}


def _gradient_warnings(shared: Shared) -> tuple[str, ...]:
    if not shared.custom_gradients:
        return ()
    return (
        f"The graph gives {listed(shared.custom_gradients)} a custom gradient, which is not "
        "translated. The outputs are right, but training will use the ordinary gradient.",
    )
