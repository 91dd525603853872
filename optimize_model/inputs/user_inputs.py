"""The user's own sample, from an .npz file with one array for each input."""

import zipfile
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..runtime.feeds import Feeds, Sample
from ..runtime.process import Refused
from ..runtime.session import Outputs, Session

MAX_USER_INPUT_BYTES = 1 << 31


def read_arrays(path: Path) -> Feeds:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_USER_INPUT_BYTES:
            raise InputError(f"{path}: the sample inputs unpack to more than {MAX_USER_INPUT_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays.files}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot read the sample inputs: {error.strerror or error}") from error
    except Exception as error:  # A damaged archive fails in zipfile, zlib or NumPy's parser, each in its own way.
        raise InputError(f"{path}: not an .npz file of plain arrays; write it with numpy.savez") from error


def checked_arrays(path: Path, arrays: Feeds, original: Session) -> Feeds:
    missing = [name for name, (kind, _) in original.inputs.items() if name not in arrays and "optional" not in kind]
    unknown = [name for name in arrays if name not in original.inputs and name not in original.defaults]
    if missing or unknown:
        fault = f"has no array for the input {missing[0]!r}" if missing else f"{unknown[0]!r} is not an input"
        raise InputError(f"{path}: {fault}; the model takes {', '.join(map(repr, original.inputs))}")
    for name, array in arrays.items():
        wanted = original.element_type(name)
        if wanted is not None and not _suits(array.dtype, wanted):
            raise InputError(f"{path}: {name!r} is {array.dtype}, but the model takes {wanted}")
    return original.cast(arrays)


def run_user_sample(path: Path, arrays: Feeds, original: Session) -> tuple[Sample, Outputs]:
    """The sample and the original's outputs for it."""
    sample = Sample(f"the inputs in {Path(path).name}", checked_arrays(path, arrays, original), from_user=True)
    try:
        return sample, original.run(sample.feeds)
    except Refused as refusal:
        raise InputError(f"{path}: the original model rejects these inputs: {refusal}") from refusal


def run_original(original: Session, sample: Sample) -> Outputs:
    """For a sample of --data, whose label says where it is from."""
    try:
        return original.run(original.cast(sample.feeds))
    except Refused as refusal:
        raise InputError(f"{sample.label}: the original model rejects this sample: {refusal}") from refusal


def _suits(given: np.dtype, wanted: np.dtype) -> bool:
    """An .npz file cannot hold strings as objects, nor bfloat16, so text and float32 stand in for them."""
    stand_in = given.kind == "U" if wanted.kind == "O" else wanted.name == "bfloat16" and given == np.float32
    return stand_in or given == wanted
