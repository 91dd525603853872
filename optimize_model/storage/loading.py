"""Turns a file or a proto into a checked, sorted model without local functions."""

import logging
import os
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import InputError
from .inlining import inline_functions
from .limits import MAX_NODES
from .parsing import TOO_DEEP, Skeleton, external_entries, parse, reading
from .schemas import check_nodes
from .structure import TOO_MANY_NODES, check_and_sort, check_limits
from .tensors import TensorReader
from .traversal import replace_tensors

SOURCE_KEY = "optimize_model.source"
"""The entry of `Model.meta` that holds the path of the file that the model was read from."""

# onnx-ir logs the defects that we raise; without a handler, Python would print them as well.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load_model(source: str | os.PathLike[str] | onnx.ModelProto) -> ir.Model:
    """Reads a model, or raises InputError. Weights stay in their files, and a proto is never changed."""
    if isinstance(source, onnx.ModelProto):
        with reading("the model"):
            return _build(source, None)
    with reading(repr(os.fspath(source))):
        skeleton = parse(Path(source))
        model = _build(skeleton.proto, skeleton)
    model.meta[SOURCE_KEY] = skeleton.file.path
    return model


def _build(proto: onnx.ModelProto, skeleton: Skeleton | None) -> ir.Model:
    _check_outline(proto)
    try:
        model = ir.serde.deserialize_model(proto)
        for opsets in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
            if "ai.onnx" in opsets:
                opsets.setdefault("", opsets.pop("ai.onnx"))
        check_limits(model)
        check_and_sort(model.graph)
        for function in model.functions.values():
            check_and_sort(function.graph, in_function=True)
        replace_tensors(model, TensorReader(skeleton))
        inline_functions(model)
        check_nodes(model)
    except (ir.serde.SerdeError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(_explain(error)) from error
    return model


def _check_outline(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph") or proto.ir_version <= 0:
        raise InputError("it is not an ONNX model, or is truncated: it has no graph or version; export it again")
    if not proto.opset_import:
        raise InputError("it has no opset import, so it is truncated or very old; download or export it again")
    if proto.graph.sparse_initializer:
        raise InputError("it has sparse weights, which are not supported; export it with dense ones")
    if len(proto.graph.node) > MAX_NODES:
        raise InputError(TOO_MANY_NODES)
    for key, _ in external_entries(proto):
        # onnx would skip a damaged "offset", and the tensor would get another's bytes.
        if key not in ("location", "offset", "length", "checksum", "basepath"):
            raise InputError(f"its external data has the unknown key {key!r}; export it again")


def _explain(error: BaseException) -> str:
    """One short line for what onnx-ir rejected. Its outer errors quote whole nodes."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, RecursionError):
        return TOO_DEEP
    first_sentence = str(error).split(". ")[0][:200]
    printable = "".join(letter if letter.isprintable() else " " for letter in first_sentence)
    if isinstance(error, NotImplementedError):
        return f"it uses a part of ONNX that is not supported ({printable}); export it with tensors only"
    return f"it is not a valid ONNX model ({printable}); export it again"
