"""Lifting under the self-check: a lift that changes a result is dropped."""

from collections.abc import Callable, Collection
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
from torchport.translation.writing.network import lay_out, needed_inputs
from torchport_compat.graph import Ref
from torchport_compat.printing import listed


class Lifted(NamedTuple):
    """The outcome of the lifts."""

    context: Context
    check: Check | None
    warnings: list[str]


def lift_checked(
    start: Callable[[], Context], read: Callable[[Value], Tensor], begin: Callable[[], None]
) -> Lifted:
    """Lift with as many of the patterns as agree with the plain program.

    Args:
        start: Gives a new context, which holds the plain program.
        read: Gives a variable's value.
        begin: Is called when the check begins.
    """

    def lifted(without: Collection[str]) -> tuple[Context, list[str]]:
        context = start()
        return context, lift(context, without)

    plain, (context, used) = start(), lifted(())
    if not used:
        return Lifted(context, Check(None, reason="the source is op by op, with no layers"), [])
    begin()
    # Where the inputs of the other functions cannot be guessed, the network's may be.
    for keys in dict.fromkeys([tuple(plain.program.results), (FORWARD,)]):
        joined = _joined(plain.program, keys)
        taken = {ref: joined.inputs[ref] for ref in needed_inputs(joined)[FORWARD]}
        subject = partial(_subject, keys=keys, taken=list(taken), read=read)
        reference = Reference(joined, list(taken.values()), subject(plain))
        if not reference.reason:
            break
    first = reference.compare(partial(subject, context))
    if first.passed is None:
        return Lifted(context, first, [f"{first} Compare with TensorFlow by `torchport verify`."])
    if first.passed:
        return Lifted(context, first, [])
    for without in (*([name] for name in reversed(used)), list(LIFTS)):
        context, _ = lifted(without)
        check = reference.compare(partial(subject, context))
        if check.passed is not False:
            break
    dropped = listed([name for name in without if name in used], 20)
    warning = f"The self-check dropped the {dropped}, since {first.reason}. They stay op by op."
    return Lifted(context, check, [warning])


def _joined(program: Program, keys: Collection[str]) -> Program:
    """One function that returns what several do."""
    return replace(program, results={FORWARD: tuple(x for k in keys for x in program.results[k])})


def _subject(
    context: Context, keys: Collection[str], taken: list[Ref], read: Callable[[Value], Tensor]
) -> Subject:
    names = {ref: f"input{index}" for index, ref in enumerate(taken)}
    network = lay_out(_joined(context.program, keys), {FORWARD: taken}, names)
    module = construct(run_source(model_file(network, "", "").plain_text()))
    weights.fill(module, network, read)
    modes = {
        network.paths[x]: mode for x, mode in context.saved_modes.items() if x in network.paths
    }
    return Subject(module, weights.sources_of(network), modes)
