"""What the user asks of a search. None of it changes the bytes that a Config gives."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import OptionError
from ..measure.loss import Metric
from ..measure.timing import Workload
from ..models import handlers
from ..passes import tradeoffs
from ..passes.rewriting import target_of


@dataclass(frozen=True, kw_only=True)
class Request:
    model_type: str = "auto"
    num_heads: int | None = None
    hidden_size: int | None = None
    verify: bool = True
    sample_inputs: Path | None = None
    data: Path | Iterable[Any] | None = None
    data_field: str | None = None
    data_label: str | None = None
    max_loss: float | None = None
    metric: Metric | None = None
    draft: Path | None = None
    strict: bool = False
    """A failure is reported, and not repaired."""
    require_fused: bool = False
    benchmark: bool = False
    tune: bool = False
    fastest: bool = False
    time_limit: float | None = None
    workload: Workload = field(default_factory=Workload)
    replays: bool = False
    """The Config is final: it is checked, and never amended."""

    @property
    def is_timed(self) -> bool:
        return self.benchmark or self.tune

    def check(self, config: Config) -> None:
        """Raises OptionError for what is wrong whatever the model."""
        handlers.named(self.model_type)
        self._check_workload()
        if self.tune and target_of(config).in_browser:
            raise OptionError("--tune times on the installed runtime, which says nothing about a browser; leave it out")
        if self.replays:
            self._check_replay(config)
        if self.data is None and (self.data_field or self.data_label):
            raise OptionError("--data-field and --data-label pick from --data; pass that too")
        for name in ("max_loss", "time_limit"):
            if (number := getattr(self, name)) is not None and not 0 < number < math.inf:
                raise OptionError(f"{tradeoffs.flag(name)} must be a number above 0")
        if self.time_limit and not (self.fastest or self.tune):
            raise OptionError("--time-limit bounds a search; pass --fastest too, or --tune")

    def inputs_given(self) -> list[str]:
        return [tradeoffs.flag(name) for name in ("data", "sample_inputs") if getattr(self, name) is not None]

    def _check_replay(self, config: Config) -> None:
        if self.tune or self.fastest:
            raise OptionError("--config repeats a result without a search; leave --tune and --fastest out")
        if missing := [flag for flag in config.fitted_to if flag not in self.inputs_given()]:
            raise OptionError(f"the result in --config was fitted to {missing[0]}; pass the same {missing[0]} again")

    def _check_workload(self) -> None:
        for name in ("threads", "batch", "length"):
            if (size := getattr(self.workload, name)) is None:
                continue
            if not self.is_timed and not self.fastest:
                raise OptionError(f"--{name} sets what is timed; pass --benchmark too, --tune or --fastest")
            if size < 1:
                raise OptionError(f"--{name} must be 1 or more")
            if self.sample_inputs and name != "threads":
                raise OptionError(f"timing uses --sample-inputs, which have their own sizes; leave --{name} out")
