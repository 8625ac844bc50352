"""`model.py`: the classes, their constructors, and `load`."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchport.translation.code import Code, call, code, map_leaves
from torchport.translation.identifiers import Namespace, identifier, shared_start, words
from torchport.translation.ir import Op, Value
from torchport.translation.layers import Layer
from torchport.translation.lowering.operands import torch_dtype
from torchport.translation.writing.blocks import Block, Instance
from torchport.translation.writing.functions import Scope, definition, function_tree, returned_type
from torchport.translation.writing.network import FEATURES, Network
from torchport.translation.writing.source import SourceFile, attribute, docstring, name

CLASS_NAME = "Net"
WEIGHTS_FILE = "weights.safetensors"

_LOAD = '''
def load() -> Net:
    """The network with its weights, in evaluation mode."""
    net = Net()
    net.load_state_dict(load_file(Path(__file__).with_name({})))
    return net.eval()
'''
_POSITIONAL = {
    r"nn\.Conv": ("in_channels", "out_channels", "kernel_size"),
    r"nn\.Dense": ("in_features", "out_features"),
    r"nn\.\w+Cell": ("input_size", "units"),
    r"(torch\.)?nn\.\w+Norm": ("features",),
    r"torch\.nn\.Dropout": ("rate",),
}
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
    stubs = [f"missing_{identifier(op.kind, 'op')}" for op, _ in network.missing]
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
    instances = [item for item in network.members if isinstance(item, Instance)]
    constructors: dict[Any, Any] = {}
    classes = Namespace([CLASS_NAME])
    for block in dict.fromkeys(instance.block for instance in instances):
        title = classes.take(_class_name(block))
        file.add(_block_class(block, title, network, file, constructors))

    constructors |= {x: _constructor(x) for x in network.members if x not in constructors}
    scope = Scope("self", network.paths, names)
    notes = {FEATURES: "The outputs, then the inner values that training reads."}
    methods = [
        function_tree(function, key, scope, file, notes.get(key, ""))
        for key, function in network.methods.items()
    ]
    own = {item: constructors[item] for item in network.members}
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


def _constructor(member: Layer | Value) -> Code:
    if isinstance(member, Layer):
        return member.constructor
    options = {} if member.dtype == "float32" else {"dtype": torch_dtype(member.dtype)}
    return call("torch.zeros", *(member.shape or [()]), **options)


def _init(
    parameters: list[ast.arg],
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
            body += file.statements("{}.requires_grad_(False)", attribute(target, key))
    return definition("__init__", [ast.arg("self"), *parameters], body, ast.Constant(None))


def _frozen(member: Any) -> Iterator[str]:
    for key, parts in member.weights.items() if isinstance(member, Layer) else ():
        is_trained = any(part.value.op.attrs.get("trainable", True) for part in parts)
        if not is_trained and not key.endswith(_STATISTICS):
            yield key


def _block_class(
    block: Block, title: str, network: Network, file: SourceFile, constructors: dict[Any, Any]
) -> ast.stmt:
    """Write the class, and enter how each instance is made. What differs becomes an argument."""
    first, namespace = block.instances[0], Namespace()
    paths = {item: network.paths[item].rpartition(".")[2] for item in first.members}
    arguments: dict[tuple[Any, ...], str] = {}
    own = {}
    for place, member in enumerate(first.members):
        rows = [list(_numbers(_constructor(x.members[place]))) for x in block.instances]
        columns = iter(zip(*rows, strict=True))

        def vary(leaf: Any, columns: Any = columns, member: Any = member) -> Any:
            if type(leaf) not in (int, float):
                return leaf
            labels, values = zip(*next(columns), strict=True)
            if len(set(values)) == 1:
                return leaf
            if values not in arguments:
                wanted = labels[0] if labels[0] not in namespace else f"{paths[member]}_{labels[0]}"
                arguments[values] = namespace.take(wanted)
            return name(arguments[values])

        own[member] = map_leaves(_constructor(member), vary)
    for index, instance in enumerate(block.instances):
        values = [column[index] for column in arguments]
        constructors[instance] = code(
            f"{{}}({', '.join(['{}'] * len(values))})", name(title), *values
        )
    parameters = [
        ast.arg(text, name(type(values[0]).__name__)) for values, text in arguments.items()
    ]
    scope = Scope("self", paths, global_names(network))
    methods = [
        _init(parameters, own, scope, network, file),
        function_tree(block.forward, "forward", scope, file),
    ]
    about = f"The scope {first.scope[-60:]}, and {len(block.instances) - 1} more like it."
    return _class(title, about, methods, file)


def _numbers(item: Any, label: str = "size") -> Iterator[tuple[str, int | float]]:
    """The numbers in a constructor, in the order of `map_leaves`, each with what it is called."""
    if type(item) is Code:
        known = next((v for key, v in _POSITIONAL.items() if re.match(key, item.template)), ())
        keywords = re.findall(r"(?:(\w+)=)?\{\d*\}", item.template)
        for index, arg in enumerate(item.args):
            keyword = keywords[index] if index < len(keywords) else ""
            yield from _numbers(arg, keyword or (known[index] if index < len(known) else label))
    elif type(item) in (list, tuple, dict):
        for part in item.values() if type(item) is dict else item:
            yield from _numbers(part, label)
    elif type(item) in (int, float):
        yield label, item


def _class_name(block: Block) -> str:
    last = [words(instance.scope.rpartition("/")[2]) for instance in block.instances]
    stems = [tuple(s for word in found if (s := re.sub(r"\d+$", "", word))) for found in last]
    stem = shared_start(stems) or Counter(stems).most_common(1)[0][0][:1] * (len(set(stems)) < 3)
    text = "".join(word.capitalize() for word in identifier("_".join(stem), "block").split("_"))
    return text if text.endswith(("Block", "Layer", "Unit", "Cell")) else f"{text}Block"


def _stub(op: Op, reason: str, title: str, file: SourceFile) -> ast.stmt:
    def describe(value: Value) -> str:
        sizes = ["?" if size is None else str(size) for size in value.shape or ()]
        return value.dtype + ("" if value.shape is None else f" [{', '.join(sizes)}]")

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
