"""Record each op's arguments, output types and attributes, for the graph reader.

Run it with TensorFlow 1.15 and then with TensorFlow 2, which adds its ops to those on file.
"""

from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef, OpList
from tensorflow.python.framework import c_api_util

TARGET = Path(__file__).parents[2] / "compat/torchport_compat/graph/op_signatures.pb"


def registered_ops():
    if tf.__version__.startswith("1."):
        for library in ("rnn", "seq2seq", "image", "layers", "framework"):
            getattr(tf.contrib, library)  # loading a library registers its ops
    definitions = c_api_util.ApiDefMap()
    return [definitions.get_op_def(name) for name in definitions.op_names()]


def signature(op):
    kept = OpDef(name=op.name, is_stateful=op.is_stateful)
    for argument in op.input_arg:
        lengths = {key: getattr(argument, key) for key in ("number_attr", "type_list_attr")}
        kept.input_arg.add(name=argument.name, is_ref=argument.is_ref, **lengths)
    kept.output_arg.extend(op.output_arg)
    for attribute in op.attr:
        default = attribute.default_value if attribute.HasField("default_value") else None
        kept.attr.add(name=attribute.name, type=attribute.type, default_value=default)
    return kept


def main():
    known = OpList.FromString(TARGET.read_bytes()).op if TARGET.exists() else []
    ops = {op.name: op for op in known}
    ops.update((op.name, signature(op)) for op in registered_ops() if not op.name.startswith("_"))
    TARGET.write_bytes(OpList(op=[ops[name] for name in sorted(ops)]).SerializeToString())


if __name__ == "__main__":
    main()
