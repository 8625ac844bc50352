"""`model.py`: the classes, their constructors, and `load`."""

import ast
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torchport.translation.code import Code, call, code, star
from torchport.translation.identifiers import Namespace, identifier
from torchport.translation.ir import Op, Value
from torchport.translation.layers import Layer
from torchport.translation.writing.blocks import Block, Instance, Row
from torchport.translation.writing.constructors import (
    Call,
    Parameter,
    block_call,
    constructor,
    parametrize,
)
from torchport.translation.writing.functions import Scope, definition, function_tree, returned_type
from torchport.translation.writing.network import Network
from torchport.translation.writing.paths import FEATURES, block_member_names
from torchport.translation.writing.source import SourceFile, attribute, docstring, name
from torchport_compat.printing import shape_text

CLASS_NAME = "Net"
WEIGHTS_FILE = "weights.safetensors"

_LOAD = '''
def load() -> Net:
    """The network with its weights, in evaluation mode."""
    net = Net()
    net.load_state_dict(load_file(Path(__file__).with_name({})))
    return net.eval()
'''
_STATISTICS = ("running_mean", "running_var")


def global_names(network: Network) -> dict[Op, str]:
    """The names of the settings, and of the functions that are left to the user."""
    namespace = Namespace()
    wanted = [identifier(op.name.rpartition("/")[2]) for op in network.settings]
    wanted = [
        op.attrs["role"].replace("rate", "dropout_rate") if "placeholder" in text else text
        for op, text in zip(network.settings, wanted, strict=True)
    ]
    names = namespace.take_all([f"{text}_" * (len(text) < 2) + text for text in wanted])
    found = {op: text.upper() for op, text in zip(network.settings, names, strict=True)}
    labels = (op.attrs.get("label", op.kind) for op, _ in network.missing)
    stubs = [f"missing_{identifier(label, 'op')}" for label in labels]
    return found | dict(
        zip((op for op, _ in network.missing), namespace.take_all(stubs), strict=True)
    )


def model_file(network: Network, title: str, about: str) -> SourceFile:
    """The file that defines the network. `about` describes its class."""
    file, names = SourceFile(title), global_names(network)
    for op in network.settings:
        file.add(*file.statements("{} = {}", name(names[op]), op.attrs["value"]))
    for op, reason in network.missing:
        file.add(_stub(op, reason, names[op], file))
    made = _Classes(network, file)
    own = {member: made.expression(member) for member in network.members}
    scope = Scope("self", network.paths, names)
    notes = {FEATURES: "The outputs, then the inner values that training reads."}
    methods = [
        function_tree(function, key, scope, file, notes.get(key, ""))
        for key, function in network.methods.items()
    ]
    start = _init([], own, scope, network, file)
    file.add(_class(CLASS_NAME, about, [start, *methods] if own else methods, file))
    file.add(*file.statements(_LOAD, WEIGHTS_FILE))
    return file


def is_parameter(value: Value, network: Network) -> bool:
    """Whether a member that is no layer is trained, or else is a buffer."""
    return bool(value.op.attrs.get("trainable")) and value not in network.assigned


def _class(title: str, about: str, methods: Sequence[ast.stmt], file: SourceFile) -> ast.stmt:
    base = file.expression(code("torch.nn.Module"))
    return ast.ClassDef(name(title).id, [base], [], [docstring(about, 1), *methods], [])


def _init(
    parameters: Sequence[Parameter],
    constructors: Mapping[Any, Any],
    scope: Scope,
    network: Network,
    file: SourceFile,
) -> ast.stmt:
    def setting(leaf: Any) -> ast.expr:
        return name(scope.globals[leaf])

    body = file.statements("super().__init__()")
    for member, made in constructors.items():
        if isinstance(member, Value):
            made = call(
                f"torch.nn.{'Parameter' if is_parameter(member, network) else 'Buffer'}", made
            )
        target = attribute(name("self"), scope.members[member])
        body += file.statements("{} = {}", target, made, other=setting)
        for key in _frozen(member):
            held = attribute(target, key) if key else target
            body += file.statements("{}.requires_grad_(False)", held)
    arguments = [ast.arg(p.name, file.expression(p.annotation())) for p in parameters]
    tree = definition("__init__", [ast.arg("self"), *arguments], body, ast.Constant(None))
    tree.args.defaults = [file.expression(p.default) for p in parameters if p.default is not None]
    return tree


def _frozen(member: Any) -> list[str]:
    """The paths of a layer's parameters that are not trained, or just "" if none is."""
    weights = member.weights if isinstance(member, Layer) else {}
    is_trained = {
        key: any(part.value.op.attrs.get("trainable", True) for part in parts)
        for key, parts in weights.items()
        if not key.endswith(_STATISTICS)
    }
    frozen = [key for key in is_trained if not is_trained[key]]
    return [""] if frozen and len(frozen) == len(is_trained) else frozen


class _Classes:
    """Writes each block's class when the first of its instances is made."""

    def __init__(self, network: Network, file: SourceFile) -> None:
        self._network, self._file = network, file
        self._titles = Namespace([CLASS_NAME])
        self._calls: dict[Instance, Call] = {}

    def expression(self, member: Any) -> Code:
        """What makes a member."""
        if not isinstance(member, Row):
            return self._call(member).code()
        items, counts = [], [(x, len([*xs])) for x, xs in groupby(map(self._call, member.members))]
        for made, count in counts:
            if count < 3:
                items += [made.code()] * count
            else:
                items.append(star(code("({} for _ in range({}))", made.code(), count)))
        if member.is_sequence:
            return call("torch.nn.Sequential", *items)
        if len(counts) == 1:
            return code("torch.nn.ModuleList([{} for _ in range({})])", made.code(), count)
        return call("torch.nn.ModuleList", items)

    def _call(self, member: Any) -> Call:
        if not isinstance(member, Instance):
            return constructor(member)
        if member not in self._calls:
            self._write(member.block)
        return self._calls[member]

    def _write(self, block: Block) -> None:
        network, file, names = self._network, self._file, block_member_names(block)
        rows = [list(map(self._call, instance.members)) for instance in block.instances]
        parameters, calls = parametrize(rows, names)
        title = self._titles.take(block.title)
        for index, instance in enumerate(block.instances):
            self._calls[instance] = block_call(title, parameters, index)
        scope = Scope("self", dict(zip(block.members, names, strict=True)), global_names(network))
        own = {member: made.code() for member, made in zip(block.members, calls, strict=True)}
        methods = [
            _init(parameters, own, scope, network, file),
            function_tree(block.forward, "forward", scope, file),
        ]
        first, others = block.instances[0], len(block.instances) - 1
        where = first.scope[-60:] if first.inner_scope else network.paths[first]
        about = f"The form of {where}{f', and of {others} more' * bool(others)}."
        file.add(_class(title, about, methods, file))


def _stub(op: Op, reason: str, title: str, file: SourceFile) -> ast.stmt:
    def describe(value: Value) -> str:
        return f"{value.dtype} {shape_text(value.shape, '')}".rstrip()

    inputs = [x for x in op.inputs if x.dtype != "resource" or x.kind != "Const"]
    types = [code("Any" if x.dtype in ("string", "list") else "Tensor") for x in inputs]
    parameters = [ast.arg(f"input{n}", file.expression(kind)) for n, kind in enumerate(types, 1)]
    about = (
        f"Left for you to write: the {op.kind[:80]} {op.name[-200:]}.\n\n"
        f"It takes {'; '.join(map(describe, inputs)) or 'nothing'}, and gives "
        f"{'; '.join(map(describe, op.outputs))}.{f' It was left since {reason}.' * bool(reason)}"
    )
    body = file.statements("raise NotImplementedError({})", f"Write {title} in model.py.")
    returns = file.expression(returned_type((None,) * len(op.outputs)))
    return definition(title, parameters, [docstring(about, 1), *body], returns)
