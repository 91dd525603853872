"""Runs the export of a checkpoint in a process of its own, so that torch never loads into ours."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError

WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
"""In the order of preference. The second kind is a pickle, of which torch is told to read nothing but tensors."""
_COMMAND = [sys.executable, "-P", "-m", f"{__package__}.pytorch"]
_NEEDS = ("torch", "transformers", "onnxscript")


def has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(any(folder.glob(pattern)) for pattern in WEIGHTS)


def require_exporter(name: str) -> None:
    if missing := [module for module in _NEEDS if importlib.util.find_spec(module) is None]:
        raise InputError(f"{name} has to be exported, which needs {missing[0]}; install optimize-model[export]")


def export(
    name: str, source: Path, folder: Path, layouts: Sequence[str], embeds: bool, tell: Callable[[str], object]
) -> dict[str, Any]:
    """Returns the exporter's versions, and the largest difference from PyTorch. Raises InputError."""
    request = {"source": str(source), "folder": str(folder), "layouts": layouts, "embeds": embeds}
    last: dict[str, Any] = {}
    with subprocess.Popen(
        _COMMAND,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
    ) as process:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps(request) + "\n")
            process.stdin.flush()
            for line in process.stdout:
                if "step" in (last := json.loads(line)):
                    tell(last["step"])
        except BaseException:
            process.kill()
            raise
    if "difference" not in last:
        death = f"the exporter ended with status {process.returncode}, as it does if memory runs out"
        raise InputError(f"cannot export {name}: {last.get('error', death)}")
    return last
