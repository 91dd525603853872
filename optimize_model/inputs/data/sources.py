"""Chooses the files that suit a model, and turns each text, image, recording or archive into samples."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...models.signature import Axis, Kind, Role, Signature
from ...runtime.feeds import Feeds, completed, fixed_size, sizes_of, token_inputs
from ...runtime.process import Refused
from ..user_inputs import checked_arrays, read_arrays
from .audio import read_audio
from .decoding import Continuer, Runner, decode_steps, reads_an_encoder
from .feeds import sliced
from .files import data_files, read_config, require_beside
from .images import read_image
from .texts import Text, read_texts
from .tokens import Tokenizer

_PROMPT_TOKENS = 256
_SINGLE_STEPS = 32
_FEWEST_WHOLE_ARCHIVES = 8


class Record(NamedTuple):
    """Is read only if it is needed. All its samples go to the same part of the data."""

    where: str
    samples: Callable[[], list[Feeds]]


def writes_text(signature: Signature) -> bool:
    return signature.kind in (Kind.DECODER, Kind.WITH_PAST, Kind.MERGED, Kind.ENCODER_DECODER)


def find_records(path: Path, model: Runner) -> tuple[str, list[Record]]:
    """The kind of data, and its records."""
    files = data_files(path)
    if "arrays" in files:
        return "arrays", _archives(files["arrays"], model)
    two_parts = reads_an_encoder(model.signature) or model.signature.kind is Kind.ENCODER_DECODER
    continuer = Continuer(model) if two_parts else None
    signature = continuer.encoder.signature if continuer else model.signature
    roles = {"image": Role.IMAGE, "audio": Role.AUDIO, "text": Role.IDS}
    kind = next((kind for kind, role in roles.items() if signature.with_role(role)), None)
    if kind is None or kind not in files or signature.speaks:
        taken = ".npz files" if kind is None or signature.speaks else f"{kind} or .npz files"
        raise InputError(f"{path} holds {' and '.join(files)} files, and this model takes {taken}; give --data those")

    finish = continuer or (lambda given: [completed(signature, given)])
    if kind != "text":
        config = require_beside(model.path, "preprocessor_config.json")
        return kind, [Record(str(file), partial(_media, file, config, signature, finish)) for file in files[kind]]
    is_decoder = writes_text(signature) and not continuer
    axis = Axis.SOURCE if signature.kind is Kind.ENCODER_DECODER else Axis.LENGTH
    if not (specs := token_inputs(signature, axis)):
        raise InputError(f"{path}: cannot tell which input takes the text; give --data .npz files")
    limits = (_PROMPT_TOKENS if is_decoder else None, signature.safe_length)
    fixed = fixed_size(signature, axis)
    by_step = is_decoder and fixed == 1
    longest = _SINGLE_STEPS if by_step else fixed or min(filter(None, limits), default=None)
    tokenize = Tokenizer(model.path, longest, specs[0].limit)

    def samples(text: Text) -> list[Feeds]:
        ids, types = tokenize(text)
        if by_step or not ids.size:
            return decode_steps(model, ids, range(ids.size))
        return finish({spec.name: array for spec, array in zip(specs, (ids, types))})

    return kind, [Record(text.where, partial(samples, text)) for text in read_texts(files[kind], running=is_decoder)]


def _media(file: Path, config_path: Path, signature: Signature, finish: Callable[[Feeds], list[Feeds]]) -> list[Feeds]:
    spec, config = signature.with_role(Role.IMAGE, Role.AUDIO)[0], read_config(config_path)
    try:
        array = read_image(file, config, spec) if spec.role is Role.IMAGE else read_audio(file, config)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{config_path}: this preprocessing is not supported ({type(error).__name__}: {error}); "
            "run your own, and give --data .npz files"
        ) from error
    if not np.isfinite(array).all():
        raise InputError(f"{file}: its values are not finite after preprocessing; remove it, or check {config_path}")
    return finish({spec.name: array})


def _archives(files: list[Path], model: Runner) -> list[Record]:
    """Each file is a sample. A few large batches are taken apart, so that some rows can be held out."""
    signature = model.signature

    def whole(file: Path) -> list[Feeds]:
        return [checked_arrays(file, read_arrays(file), model.session)]

    if len(files) >= _FEWEST_WHOLE_ARCHIVES:
        return [Record(str(file), partial(whole, file)) for file in files]
    records = []
    for file in files:
        (arrays,) = whole(file)
        rows = _rows(signature, arrays)
        if len(rows) > 1 and _accepts(model, rows[0]):
            records += [Record(f"{file}, row {at}", partial(list, [row])) for at, row in enumerate(rows)]
        else:
            records.append(Record(str(file), partial(list, [arrays])))
    return records


def _rows(signature: Signature, arrays: Feeds) -> list[Feeds]:
    """Where no axis is known to be the batch, it is the first one, if that has the same name in all inputs."""
    if (main := signature.main_input) is None:
        return []
    if Axis.BATCH in main.axes:
        count = sizes_of(signature, {main.name: arrays[main.name]}).get(Axis.BATCH, 1)
        return [sliced(signature, arrays, {Axis.BATCH: slice(row, row + 1)}) for row in range(count)]
    if len({spec.shape[:1] for spec in signature.inputs}) > 1 or len(main.shape) < 2:
        return []
    names = [spec.name for spec in signature.inputs]
    return [arrays | {name: arrays[name][row : row + 1] for name in names} for row in range(len(arrays[main.name]))]


def _accepts(model: Runner, feeds: Feeds) -> bool:
    try:
        model.session.run(feeds)
    except Refused:
        return False
    return True
