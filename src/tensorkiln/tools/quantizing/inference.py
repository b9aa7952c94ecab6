"""The types and ranks of a model's tensors. What the file declares about them is not trusted."""

import contextlib
import copy
from collections.abc import Iterable

import onnx

from tensorkiln.errors import Error
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.topology import own_names
from tensorkiln.tools.onnx_graphs import graphs_in
from tensorkiln.tools.quantizing.editor import ModelEditor
from tensorkiln.tools.quantizing.running import source_of


def inferred_types(editor: ModelEditor) -> dict[str, onnx.TypeProto.Tensor]:
    bare = copy.deepcopy(editor.proto)
    del bare.graph.value_info[:], bare.graph.output[:]
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        bare = onnx.shape_inference.infer_shapes(bare)
    return {
        info.name: info.type.tensor_type
        for graph in reversed(list(graphs_in(bare.graph)))
        for info in (*graph.input, *graph.value_info)
    }


def ranks_of(editor: ModelEditor, names: Iterable[str]) -> dict[str, int]:
    """The ranks that can be inferred, in the main graph only: subgraphs may reuse names."""
    own = own_names(editor.graph).union(*(node.output for node in editor.graph.node))
    wanted = [name for name in names if name in own]
    types = inferred_types(editor) if wanted else {}
    shaped = [name for name in wanted if name in types and types[name].HasField("shape")]
    ranks = {name: len(types[name].shape.dim) for name in shaped}
    # ONNX loses the rank at a computed shape. The importer does not, but is slower.
    if lost := [name for name in wanted if name not in ranks]:
        with contextlib.suppress(Error):
            outputs = import_onnx(source_of(editor, lost)).outputs
            ranks |= {name: value.ndim for name, value in outputs.items()}
    return ranks
