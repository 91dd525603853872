"""`--config`: reads the Configs that a report stored, or a bare one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import InputError, OptionError
from ..models.settings import read_json
from ..passes import tradeoffs

# In the reports of 0.2.0, disabling one of these turned a form on.
_OPPOSITES = {
    "plain-matmul": "linear-as-conv",
    "plain-conv-1d": "lift-conv",
    "always-mask": "skip-full-mask",
    "plain-norm": "skip-layer-norm",
}


def stored_configs(stored: Path | Config, flags: Config, arguments: Mapping[str, Any]) -> dict[Path | None, Config]:
    """`flags` and `arguments` are those given beside --config. They may repeat it, and must not change it."""
    if not isinstance(stored, Path | Config):
        raise OptionError(f"config takes a path or a result's config, and not a {type(stored).__name__}")
    configs, options = ({None: stored}, {}) if isinstance(stored, Config) else _read(stored)
    for name, value in vars(flags).items():
        # A Config holds what became of a flag, so that of the report's own command may differ from it.
        for config in configs.values() if value not in (getattr(Config, name), options.get(name)) else ():
            kept = getattr(config, name)
            if not (set(value) <= set(kept) if isinstance(value, tuple) else value == kept):
                raise OptionError(f"{tradeoffs.flag(name)} contradicts --config; leave it out, or edit the file")
    # These choose the files and the samples, and so are in no graph's Config.
    is_fitted = any("--data" in config.fitted_to for config in configs.values())
    for name in ("draft", "loader", *["data_field"] * is_fitted):
        if options.get(name) not in (None, "genai") and not arguments[name]:
            raise OptionError(f"the result in --config had {tradeoffs.flag(name)} {options[name]}; pass that again")
    return configs


def _read(path: Path) -> tuple[dict[Path | None, Config], dict[str, Any]]:
    """Also gives a report's options."""
    content = read_json(path)
    try:
        if "schema" not in content:
            return {None: Config.from_json(content)}, {}
        results = {Path(entry["input"]): entry["result"] for entry in content["models"] if entry["result"]}
        if not results:
            raise OptionError("no model in it has a result")
        options = {**content["options"]}
        return {
            name: Config.from_json(result.get("config") or _migrated(options, result))
            for name, result in results.items()
        }, options
    except OptionError as error:
        raise InputError(f"cannot replay {str(path)!r}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot replay {str(path)!r}: it is neither a report nor a config") from error


def _migrated(options: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """A report of 0.2.0 or before holds the flags, and not what a search made of them."""
    if options.get("tune") or options.get("max_loss") or (options.get("data") and options.get("quantize")):
        raise OptionError("it is older than --config, and lacks what its search chose; run that command again")
    entries = {field.name: options[field.name] for field in dataclasses.fields(Config) if field.name in options}
    return entries | {
        "runtime": result.get("runtime", {}).get("written_for"),
        "disable": [name for name in options["disable"] if name not in _OPPOSITES],
        "enable": [_OPPOSITES[name] for name in options["disable"] if name in _OPPOSITES],
    }
