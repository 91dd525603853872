"""Reads a Signature from a graph: from the names and types of its inputs, and from how it uses them."""

import re
from dataclasses import replace

import onnx_ir as ir

from ..graph.declared import Declared, declared_shape
from .signature import CACHE_NAME, CARRIED, Axis, Input, Kind, Role, Signature, cache_stem
from .usage import Usage

_QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeWithOrder"}


def read_signature(model: ir.Model) -> Signature:
    """Reads the signature from the interface and from how the graph uses it. Keeps no reference to the model."""
    usage = Usage(model)
    values = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    outputs = tuple(value.name or "" for value in model.graph.outputs)
    inputs = [_read_input(value, usage) for value in values.values()]
    convolutions = [usage.first_convolution(values[spec.name]) for spec in inputs if spec.role is Role.IMAGE]
    patch = next((found[1] for found in convolutions if found), 1)
    inputs = [
        replace(spec, patch=patch) if "patch" in spec.name and spec.role is Role.MASK else spec for spec in inputs
    ]
    whole = any(spec.role is Role.IDS and spec.name.startswith("decoder_") for spec in inputs)
    inputs = _fixed_states([replace(spec, axes=_axes(spec, whole)) for spec in inputs])
    inputs = _pair_caches(_share_axes(inputs), outputs)

    positions = [values[spec.name] for spec in inputs if spec.role is Role.POSITIONS]
    causal, window = usage.reach(positions)
    causal |= any(spec.role in (Role.PAST, Role.STATE) for spec in inputs)
    grid = usage.patch_grid() if patch > 1 else None
    return Signature(
        kind=_kind(inputs, outputs, whole, causal),
        inputs=tuple(inputs),
        outputs=outputs,
        pooled_outputs=tuple(str(v.name) for v in model.graph.outputs if v.shape is not None and len(v.shape) < 3),
        # Distances, unlike positions, are clipped before their lookup, so their tables bound nothing.
        max_length=usage.table_rows(positions + usage.counters(), clipped=False),
        image_size=grid and grid * patch,
        causal=causal,
        window=window,
        precision=_precision(usage, model.graph),
        random=usage.is_random(),
        speaks=any(spec.role is Role.IDS for spec in inputs) and usage.upsamples_in_time(),
        traced_sizes=tuple(usage.leading_sizes()),
    )


def _read_input(value: ir.Value, usage: Usage) -> Input:
    name, dtype = value.name or "", value.dtype or ir.DataType.FLOAT
    declared = declared_shape(value)
    shape: tuple[Declared, ...] = (None, None) if declared is None else declared
    is_sequence = isinstance(value.type, ir.SequenceType) or (
        isinstance(value.type, ir.OptionalType) and isinstance(value.type.elem_type, ir.SequenceType)
    )
    limit = usage.table_rows([value]) if dtype.is_integer() else None
    if is_sequence:
        role = Role.OTHER
    elif dtype.is_floating_point() or (dtype == ir.DataType.INT8 and CACHE_NAME.search(name)):
        role = _float_role(value, name.lower(), shape, usage)
    else:
        role = _discrete_role(value, name.lower(), len(shape), limit, usage)
    if role in (Role.IMAGE, Role.LATENT, Role.AUDIO) and len(shape) > 2 and not isinstance(shape[1], int):
        channels = usage.first_convolution(value)
        shape = (shape[0], channels[0], *shape[2:]) if channels else shape
    if role is Role.STATE and len(shape) == 3 and not isinstance(shape[2], int):
        shape = (*shape[:2], usage.kernel_width(value) or shape[2])
    return Input(name, role, dtype, shape, axes=(), limit=limit, is_sequence=is_sequence)


def _discrete_role(value: ir.Value, name: str, rank: int, limit: int | None, usage: Usage) -> Role:
    is_integer = value.dtype is not None and value.dtype.is_integer()
    if not is_integer and value.dtype != ir.DataType.BOOL:
        return Role.OTHER
    if "use_cache" in name:
        return Role.CACHE_BRANCH
    if rank >= 2 and re.search(r"mask(?![a-z])(?!_?(pos|ind|id|len))", name):
        return Role.MASK
    if not is_integer:
        return Role.OTHER
    if rank and re.search(r"position_?ids|cache_position|^positions", name):
        return Role.POSITIONS
    if not rank and re.search(r"(^|\.)cache\.", name):
        return Role.COUNTER
    if "timestep" in name:
        return Role.TIMESTEP
    if rank == 1 and re.search(r"len(gth)?s?$", name):
        return Role.LENGTHS
    if rank >= 2 and (limit or re.search(r"(input|type|segment|token)_ids|tokens$", name)):
        return Role.IDS
    beside_ids = rank == 2 and value.graph is not None and usage.table_rows(value.graph.inputs)
    return Role.MASK if beside_ids and usage.is_inverted_or_tested(value) else Role.OTHER


def _float_role(value: ir.Value, name: str, shape: tuple[Declared, ...], usage: Usage) -> Role:
    rank = len(shape)
    if rank >= 3 and re.search(r"past|cache", name):
        if re.search(r"(?<![a-z])(conv|recurrent|ssm)(?![a-z])", name):
            return Role.STATE
        return Role.CROSS_PAST if re.search(r"encoder|cross", name) else Role.PAST
    if "mask" in name:  # A float mask that is added holds biases, not 0 and 1.
        return Role.MASK if rank == 2 and not usage.is_added(value) else Role.OTHER
    if "timestep" in name and rank <= 1:
        return Role.TIMESTEP
    if rank == 3 and re.search(r"encoder_(hidden|out)|^context$|^memory$", name):
        return Role.CONTEXT
    if rank == 3 and "embeds" in name:
        return Role.EMBEDDINGS
    if rank in (2, 3) and re.search(r"input_(features|values)|audio|waveform|speech|(^|_)mel", name):
        return Role.AUDIO
    if rank == 4:
        convolution = usage.first_convolution(value)
        channels = convolution[0] if convolution else shape[1]
        if "latent" in name or (name == "sample" and channels not in (1, 3)):
            return Role.LATENT
        if convolution or re.search(r"pixel|image|^sample$", name):
            return Role.IMAGE
    return Role.OTHER


def _axes(spec: Input, whole: bool) -> tuple[Axis, ...]:
    """The meaning of each axis. In a whole encoder-decoder, the inputs without a prefix feed the encoder."""
    rank = len(spec.shape)
    at_source = not spec.name.startswith("decoder_") if whole else "encoder" in spec.name
    tokens = Axis.SOURCE if at_source else Axis.LENGTH
    meanings: dict[int, Axis] = {}
    match spec.role:
        case Role.IDS | Role.EMBEDDINGS:
            meanings = {0: Axis.BATCH, 1: tokens}
        case Role.MASK if rank == 3 and ("pixel" in spec.name or spec.patch > 1):
            meanings = {0: Axis.BATCH, 1: Axis.HEIGHT, 2: Axis.WIDTH}
        case Role.MASK:
            meanings = {rank - 2: tokens, 0: Axis.BATCH, rank - 1: Axis.SOURCE if at_source else Axis.TOTAL}
        case Role.POSITIONS:
            meanings = {rank - 2: Axis.BATCH, rank - 1: tokens}
        case Role.CONTEXT:
            meanings = {0: Axis.BATCH, 1: Axis.SOURCE}
        case Role.PAST | Role.CROSS_PAST:
            batch = int(rank == 5)  # Keys and values stacked on the first axis.
            dynamic = [axis for axis in range(batch + 1, rank) if not isinstance(spec.shape[axis], int)]
            growing = dynamic[0] if len(dynamic) == 1 else rank - 2
            meanings = {batch: Axis.BATCH, growing: Axis.PAST if spec.role is Role.PAST else Axis.SOURCE}
        case Role.IMAGE | Role.LATENT:
            side = 1 if spec.shape[3] in (1, 3) and spec.shape[1] not in (1, 3, 4) else 2
            meanings = {0: Axis.BATCH, side: Axis.HEIGHT, side + 1: Axis.WIDTH}
        case Role.AUDIO:
            meanings = {0: Axis.BATCH} | {a: Axis.FRAMES for a in range(1, rank) if not isinstance(spec.shape[a], int)}
        case Role.LENGTHS | Role.TIMESTEP | Role.STATE:
            meanings = {0: Axis.BATCH}
    return tuple(meanings.get(axis, Axis.FREE) for axis in range(rank))


def _fixed_states(inputs: list[Input]) -> list[Input]:
    """Beside a KV cache that grows, a past of fixed size is a convolution's or a recurrence's state."""

    def grows(spec: Input) -> bool:
        return any(axis is Axis.PAST and not isinstance(dim, int) for axis, dim in zip(spec.axes, spec.shape))

    def as_state(spec: Input) -> Input:
        axes = tuple(Axis.FREE if axis is Axis.PAST else axis for axis in spec.axes)
        return replace(spec, role=Role.STATE, axes=axes)

    if not any(map(grows, inputs)):
        return inputs
    return [as_state(spec) if spec.role is Role.PAST and not grows(spec) else spec for spec in inputs]


def _share_axes(inputs: list[Input]) -> list[Input]:
    """Gives an axis without a meaning that of another with the same dimension name."""
    named = {dim: axis for spec in inputs[::-1] for dim, axis in zip(spec.shape, spec.axes) if axis is not Axis.FREE}
    known = {axis for spec in inputs for axis in spec.axes}

    def meaning(spec: Input, index: int) -> Axis:
        dim, axis = spec.shape[index], spec.axes[index]
        if spec.role is Role.MASK and axis in (Axis.TOTAL, Axis.SOURCE) and Axis.FRAMES in known:
            return axis if axis is Axis.TOTAL and Axis.LENGTH in known else Axis.FRAMES
        if axis is not Axis.FREE or isinstance(dim, int):
            return axis
        if dim in named and dim is not None:
            return named[dim]
        if index == 0 and (dim is None or "batch" in dim.lower()):
            return Axis.BATCH
        return Axis.LENGTH if index == 1 and dim is None and Axis.TOTAL in known else axis

    return [replace(spec, axes=tuple(meaning(spec, index) for index in range(len(spec.shape)))) for spec in inputs]


def _pair_caches(inputs: list[Input], outputs: tuple[str, ...]) -> list[Input]:
    """Pairs by name, and by order where the names do not correspond but the counts do."""
    caches = [spec.name for spec in inputs if spec.role in CARRIED]
    presents = [name for name in outputs if CACHE_NAME.search(name)]
    by_stem = {cache_stem(name): name for name in presents}
    pairs = {name: by_stem[cache_stem(name)] for name in caches if cache_stem(name) in by_stem}
    if not pairs and len(caches) == len(presents):
        pairs = dict(zip(caches, presents))
    return [replace(spec, present=pairs.get(spec.name)) for spec in inputs]


def _kind(inputs: list[Input], outputs: tuple[str, ...], whole: bool, causal: bool) -> Kind:
    roles = {spec.role for spec in inputs}
    if Role.CACHE_BRANCH in roles:
        return Kind.MERGED
    if roles & {Role.PAST, Role.CROSS_PAST, Role.STATE}:
        return Kind.WITH_PAST
    if whole:
        return Kind.ENCODER_DECODER
    for role, kind in ((Role.LATENT, Kind.LATENT), (Role.IMAGE, Kind.IMAGE), (Role.AUDIO, Kind.AUDIO)):
        if role in roles:
            return kind
    if not roles & {Role.IDS, Role.EMBEDDINGS, Role.MASK}:
        return Kind.OTHER
    generates = any(name.startswith(("present", "cache.")) or (causal and name == "logits") for name in outputs)
    return Kind.DECODER if generates or Role.CONTEXT in roles else Kind.ENCODER


def _precision(usage: Usage, graph: ir.Graph) -> ir.DataType:
    if any(node.op_type in _QUANTIZERS or node.attributes.get_int("accuracy_level") == 4 for node in usage.nodes):
        return ir.DataType.INT8
    interface = {value.dtype for value in (*graph.inputs, *graph.outputs)}
    halves = (
        half for half in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16) if half in interface or usage.multiplies_in(half)
    )
    return next(halves, ir.DataType.FLOAT)
