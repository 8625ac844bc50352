"""Small graphs, written with TensorFlow's own messages."""

from google.protobuf import text_format
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

from torchport_compat.graph import read_graph

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'
PLACEHOLDER = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'


def node(name, op, *inputs, attrs=FLOAT):
    edges = " ".join(f'input: "{source}"' for source in inputs)
    return f'node {{ name: "{name}" op: "{op}" {edges} {attrs} }}\n'


def constant(dtype, shape, values):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ {dims} }} {values} }}"
    attrs = f'attr {{ key: "dtype" value {{ type: {dtype} }} }}'
    return node("c", "Const", attrs=f'{attrs} attr {{ key: "value" value {{ {tensor} }} }}')


def graph_def(text):
    return text_format.Parse(text, GraphDef())


def read(folder, text):
    (folder / "graph.pb").write_bytes(graph_def(text).SerializeToString())
    return read_graph(folder / "graph.pb")


def meta_graph(path):
    return MetaGraphDef.FromString(path.read_bytes())


def structure(graph):
    """All that a graph says, with every attribute decoded."""
    return {
        name: (n.op, n.inputs, n.controls, repr(n.attrs), graph.output_dtypes(n))
        for name, n in graph.nodes.items()
    }
