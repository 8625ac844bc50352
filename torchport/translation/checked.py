"""Lifting under the self-check: a lift that changes a result is dropped."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from torchport.translation import weights
from torchport.translation.building import construct, run_source
from torchport.translation.check import Check, Reference, Subject
from torchport.translation.ir import FORWARD, Program, Value
from torchport.translation.lifting.context import Context
from torchport.translation.lifting.driver import LIFTS, lift
from torchport.translation.writing.model_file import model_file
from torchport.translation.writing.network import Network, lay_out, needed_inputs
from torchport_compat.graph import Ref
from torchport_compat.printing import listed

CHECKS = ("Running it op by op", "Checking the layers")


class Lifted(NamedTuple):
    """The outcome of the lifts. `network` is the one that was checked, if it is the whole."""

    context: Context
    check: Check | None
    warnings: list[str]
    network: Network | None = None


def lift_checked(
    start: Callable[[], Context],
    read: Callable[[Value], Tensor],
    names: Mapping[Ref, str],
    progress: Callable[[str], None],
) -> Lifted:
    """Lift with as many of the patterns as agree with the plain program.

    Args:
        start: Gives a new context, which holds the plain program.
        read: Gives a variable's value.
        names: What the source calls each input.
        progress: Is told of each step as it begins.
    """
    plain, context = start(), start()
    if not (used := lift(context, (), progress)):
        form = "the Keras model layer by layer" if context.graph.keras else "the graph op by op"
        reason = f"the source follows {form}, so there is no rewrite to check"
        return Lifted(context, Check(None, reason=reason), [])
    progress(CHECKS[0])
    # Where the inputs of the other functions cannot be guessed, the network's may be.
    for keys in dict.fromkeys([tuple(plain.program.results), (FORWARD,)]):
        joined = _joined(plain.program, keys)
        taken = {ref: joined.inputs[ref] for ref in needed_inputs(joined)[FORWARD]}
        arguments = {FORWARD: list(taken)}
        network = lay_out(joined, arguments, names, is_tidy=False)
        reference = Reference(joined, list(taken.values()), partial(_subject, network, plain, read))
        if not reference.reason:
            break
    progress(CHECKS[1])

    def compared(context: Context) -> Lifted:
        network = lay_out(_joined(context.program, keys), arguments, names)
        check = reference.compare(partial(_subject, network, context, read))
        return Lifted(context, check, [], network if len(plain.program.results) == 1 else None)

    first = found = compared(context)
    assert first.check is not None
    if first.check.passed is None:
        first.warnings.append(f"{first.check} Compare with TensorFlow by `torchport verify`.")
    if first.check.passed is not False:
        return first
    for without in (*([name] for name in reversed(used)), list(LIFTS)):
        lift(context := start(), without)
        found = compared(context)
        if found.check and found.check.passed is not False:
            break
    dropped = listed([name for name in without if name in used], 20)
    found.warnings.append(
        f"The self-check dropped the {dropped}, since {first.check.reason}. They are translated "
        "as plain ops."
    )
    return found


def _joined(program: Program, keys: Collection[str]) -> Program:
    """One function that returns what several do."""
    if len(program.results) == 1:
        return program
    return replace(program, results={FORWARD: tuple(x for k in keys for x in program.results[k])})


def _subject(network: Network, context: Context, read: Callable[[Value], Tensor]) -> Subject:
    module = construct(run_source(model_file(network, "", "").plain_text()))
    weights.fill(module, network, read)
    paths = network.paths
    modes = {paths[layer]: mode for layer, mode in context.saved_modes.items() if layer in paths}
    return Subject(module, weights.sources_of(network), modes)
