"""The arguments of one call, from the command or from Python, checked and sorted by what they decide."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import onnx

from ..config import Config, FusionOptions
from ..errors import OptionError
from ..inputs.data import all_data_files
from ..inputs.data.examples import most_kept
from ..measure.timing import Workload
from ..models.export import Source
from ..passes import tradeoffs
from ..passes.rewriting import target_of
from ..runtime.session import installed_version
from ..search.request import Request
from ..targets import Target
from .checkpoints.hub import name_in
from .loaders import LOADERS
from .plot import check_plot
from .replay import stored_configs

PathLike = str | os.PathLike[str]
_PATHS = ("source", "output", "sample_inputs", "data", "report", "config", "plot", "draft")


@dataclass(frozen=True)
class Call:
    source: Source
    output: Path | None
    configs: Mapping[Path | None, Config]
    """By the input that a report stored each for. One without a path is for every model."""
    request: Request
    dry_run: bool
    jobs: int
    report: Path | None
    loader: str | None
    plot: Path | None
    options: dict[str, Any]
    """The arguments as the report shows them."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Call:
        """`arguments` are those of `optimize`. Raises OptionError for what is wrong whatever the model."""
        given: dict[str, Any] = {
            name: Path(value) if name in _PATHS and isinstance(value, str | os.PathLike) else value
            for name, value in arguments.items()
        }
        if isinstance(given["data"], Iterator) and _is_folder(given["source"]):
            given["data"] = list(islice(given["data"], most_kept(None)))  # each export reads it
        options = given.pop("options") or FusionOptions()
        if (loader := given["loader"]) not in (None, *LOADERS):
            raise OptionError(f"--loader is one of {', '.join(LOADERS)}, and not {loader!r}")
        if options.genai and loader not in (None, "genai"):
            raise OptionError(f"--genai writes a folder that {loader} does not load; leave out one of the two")
        if loader == "genai" and given["config"] is None:
            options = dataclasses.replace(options, genai=True)
        if given["draft"] and given["config"] is None:
            if not options.genai:
                raise OptionError("--draft needs --genai")
            options = dataclasses.replace(options, speculate=True)
        config = Config.of(options, **{name: given[name] for name in ("target", "runtime", "external_data")})
        configs = {None: config} if given["config"] is None else stored_configs(given["config"], config, given)
        configs = {path: _for_this_machine(tradeoffs.settled(found)) for path, found in configs.items()}
        workload = Workload(given["threads"], given["batch"], given["length"], padded=options.remove_padding)
        if given["max_loss"] is not None and given["config"] is None and tradeoffs.tolerance(configs[None]) is None:
            given["fastest"] = True
        if given["plot"]:
            if not given["fastest"]:
                raise OptionError("--plot draws what --fastest tried; pass that too")
            check_plot(given["plot"])
        asked = {field.name: given[field.name] for field in dataclasses.fields(Request) if field.name in given}
        request = Request(**asked, workload=workload, replays=given["config"] is not None)
        for found in configs.values():
            request.check(found)
        if given["jobs"] < 1:
            raise OptionError("--jobs must be 1 or more")
        if given["jobs"] > 1 and given.get("metric"):
            raise OptionError("a metric cannot be sent to other processes; leave jobs out")
        source, output = given.pop("source"), given.pop("output")
        if not isinstance(given["data"], Path | None):  # the samples are no business of the report
            given["data"] = "<samples>"
        shown = {name: _plain(value) for name, value in sorted((given | vars(options)).items())}
        return cls(
            source,
            output,
            configs,
            request,
            given["dry_run"],
            given["jobs"],
            given["report"],
            loader,
            given["plot"],
            shown,
        )

    @property
    def is_folder(self) -> bool:
        return _is_folder(self.source)

    @property
    def writes_genai_folder(self) -> bool:
        """From one model into one model, `genai` gives the graph alone."""
        if isinstance(self.source, onnx.ModelProto) or not any(config.genai for config in self.configs.values()):
            return False
        return self.is_folder or (self.output.suffix.lower() != ".onnx" if self.output else self.dry_run)

    @property
    def is_for_browser(self) -> bool:
        return any(target_of(config).in_browser for config in self.configs.values())

    @property
    def files_given(self) -> list[Path]:
        """Those that are read besides the models."""
        data = all_data_files(self.request.data) if isinstance(self.request.data, Path) else []
        return [*filter(None, [self.request.sample_inputs]), *data]

    def config_for(self, model: Source) -> Config:
        """Of a report's, the one whose input ends most like this one's path."""
        if len(self.configs) == 1:
            return next(iter(self.configs.values()))
        ending = model.absolute().parts[::-1] if isinstance(model, Path) else ()
        shared = {path: len([*takewhile(bool, map(eq, path.parts[::-1], ending))]) for path in self.configs if path}
        if not shared[nearest := max(shared, key=shared.__getitem__)]:
            raise OptionError(f"the report in --config has no entry for {ending[0] if ending else 'this model'}")
        return self.configs[nearest]


def _is_folder(source: Source) -> bool:
    return name_in(source) is not None or (isinstance(source, Path) and os.path.isdir(source))


def _for_this_machine(config: Config) -> Config:
    """With the runtime's version filled in, so that a replay elsewhere writes the same."""
    target = Target.chosen(config.target, config.runtime, installed_version)
    return dataclasses.replace(config, runtime=str(target.version))


def _plain(value: object) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, str) for item in value):
        return sorted(value)
    return str(value) if isinstance(value, Path) else f"<{type(value).__name__}>"
