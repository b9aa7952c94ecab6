"""Writes a model as an ONNX file, with a data file beside it if protobuf cannot hold it."""

import contextlib
import copy
import os

from tensorkiln.errors import InputError, quoted
from tensorkiln.frontend.onnx.pinned_file import PinnedFile
from tensorkiln.runtime.os import files
from tensorkiln.tools.onnx_graphs import tensors_in
from tensorkiln.tools.quantizing.editor import ModelEditor, raw_bytes

# Protobuf stops at 2 GiB. The rest is room for the tensors' own headers.
LARGEST_FILE = 2**31 - 2**24
_PAGE = 4096


def check_destination(path: str, editor: ModelEditor) -> None:
    if problem := files.why_unwritable(path):
        raise InputError(f"cannot write {quoted(path)}: {problem}")
    source = editor.source
    own = [
        x.path
        for x in (source.content, *source.external_files.values())
        if isinstance(x, PinnedFile)
    ]
    if os.path.exists(path) and any(os.path.samefile(path, each) for each in own):
        raise InputError(f"{quoted(path)} is a file of the model itself; name another output")


def write(editor: ModelEditor, path: str) -> list[str]:
    """The paths that were written. Each appears whole or not at all, and the model last."""
    proto = copy.deepcopy(editor.proto)
    held = [(x, editor.array(x)) for x in tensors_in(proto.graph) if x.external_data]
    size = sum(x.nbytes // 2 if x.dtype.name == "int4" else x.nbytes for _, x in held)
    paths = [path] if proto.ByteSize() + size <= LARGEST_FILE else [path, f"{path}.data"]
    for each in paths:
        check_destination(each, editor)
    try:
        with contextlib.ExitStack() as stack:
            model, *beside = [stack.enter_context(files.replacing(each)) for each in paths]
            for tensor, array in held:
                tensor.ClearField("external_data")
                if not beside:
                    tensor.ClearField("data_location")
                    tensor.raw_data = bytes(raw_bytes(array))
                    continue
                beside[0].write(bytes(-beside[0].tell() % _PAGE))  # so that it can be mapped
                place = {"location": os.path.basename(paths[1]), "offset": beside[0].tell()}
                place["length"] = beside[0].write(raw_bytes(array))
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
            model.write(proto.SerializeToString())
            model.flush()
            editor.source.check_external_files()
    except OSError as error:
        raise InputError(f"cannot write {quoted(path)}: {files.reason(error)}") from None
    return paths
