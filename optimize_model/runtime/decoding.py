"""The one decode loop. It drives graphs by the roles of their ports, so an original and its result run alike.

The rows of a batch advance together, one column of tokens after the other: a row is fed its prompt for as long as that
lasts. So no row is padded, and it does not matter on which side a graph expects padding, or whether it has a mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..models.decoders import BUFFERS
from ..models.signature import CARRIED, Axis, Role, Signature
from .feeds import Feeds, completed, fixed_size, token_inputs
from .session import Outputs, Session

Choose = Callable[[np.ndarray], np.ndarray]
"""From the logits of each row to its next token."""

_MOST_LOGITS = 1 << 23  # of one run, so that memory does not follow the vocabulary
_FOLLOWED = 16  # tokens of a row in one run; a model made for speculation gives true logits for few more
_RECURRENT_CHUNK = 64  # tokens; a recurrence is exported as one chunk, and takes no more


@dataclass
class LoadedGraph:
    session: Session
    signature: Signature
    needs_whole_prompt: bool = False
    last_feeds: Feeds = field(default_factory=dict)
    milliseconds: float = 0.0
    """Spent in all runs so far, without passing tensors between the processes."""

    def run(self, feeds: Feeds, hold: Collection[str] = ()) -> Outputs:
        """Raises Refused."""
        self.last_feeds = feeds
        outputs, milliseconds = self.session.step(self.session.cast(feeds), hold)
        self.milliseconds += milliseconds
        return outputs

    @property
    def buffers(self) -> list[str]:
        """The KV caches that hold past and present in one tensor, as under GenAI."""
        return [name for name, (_, dims) in self.session.inputs.items() if BUFFERS.intersection(dims)]


def logits_of(signature: Signature) -> str | None:
    """The output that predicts each next token."""
    others = [name for name in signature.outputs if name not in (*signature.cache_outputs, *signature.pooled_outputs)]
    if "logits" in others:
        return "logits"
    return others[0] if len(others) == 1 and has_cache(signature) and "hidden" not in others[0] else None


def has_cache(signature: Signature) -> bool:
    return bool(signature.with_role(Role.PAST, Role.STATE))


def greedy(logits: np.ndarray) -> np.ndarray:
    return logits.argmax(axis=-1)


def sampler(seed: int = 0) -> Choose:
    """Draws from the model's own distribution."""
    rng = np.random.default_rng(seed)

    def choose(logits: np.ndarray) -> np.ndarray:
        sums = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -60)).cumsum(axis=-1, dtype=np.float64)
        return (sums < rng.random((len(sums), 1)) * sums[:, -1:]).sum(axis=-1)

    return choose


class Decoding:
    """One batch on its way through a first step and the cached steps. Every method raises Refused."""

    def __init__(
        self, first: LoadedGraph, step: LoadedGraph | None = None, given: Feeds | None = None, capacity: int = 0
    ) -> None:
        """`given` are the inputs that follow from an encoder. `capacity` is the room of a shared KV buffer."""
        self._first, self._step, self._capacity = first, step or first, capacity
        self.carried: Feeds = dict(given or {})
        """What the next step is fed beside its tokens."""
        self.outputs: Outputs = {}
        """Those of the last run, each still in the runtime's process."""
        self._tokens = self._mask = np.zeros((0, 0), np.int64)
        self._vocabulary = token_inputs(first.signature, Axis.LENGTH)[0].limit
        self._logits, self._new, self._only_last = "", 0, False

    @property
    def length(self) -> int:
        return self._tokens.shape[1]

    def feed(self, tokens: np.ndarray, mask: np.ndarray | None = None) -> None:
        """In as few runs as the graphs allow."""
        mask = np.ones_like(tokens) if mask is None else mask
        while tokens.size:
            width = self._widest(tokens.shape[1])
            self._run(tokens[:, :width], mask[:, :width])
            tokens, mask = tokens[:, width:], mask[:, width:]

    def first_feeds(self, tokens: np.ndarray) -> Feeds:
        """What the first run would be fed, of as many of these tokens as it takes."""
        tokens = tokens[:, : self._widest(tokens.shape[1])]
        return self._feeds(self._first, tokens, np.ones_like(tokens), 0)

    def logits(self) -> np.ndarray:
        """(batch, tokens, vocabulary): those of the last run's new tokens, or of only the last of them."""
        return np.asarray(self.outputs[self._logits], np.float32)[:, -self._new :]

    def follow(self, tokens: np.ndarray, start: int) -> Iterator[tuple[int, np.ndarray]]:
        """Teacher forcing. Yields the logits that predict the tokens from `start` on, after the first one's place."""
        self._read_prompt(tokens[:, :start])
        yield start, self.logits()[:, -1:]
        while (left := tokens.shape[1] - 1 - self.length) > 0:
            if has_cache(self._step.signature):
                width = 1 if self._only_last else self._widest(self._affordable(len(tokens), min(left, _FOLLOWED)))
            else:  # Each run repeats the whole text, so some predictions have to do.
                width = min(left, _FOLLOWED) if self._only_last else left
            self.feed(tokens[:, self.length : self.length + width])
            logits = self.logits()
            yield self.length + 1 - logits.shape[1], logits

    def write(
        self, prompts: Sequence[Sequence[int | None]], most: int, choose: Choose = greedy, ends: Collection[int] = ()
    ) -> list[list[int]]:
        """Each prompt with up to `most` new tokens. None in a prompt is the model's choice, as Whisper's language."""
        start = min([*prompt, None].index(None) for prompt in prompts)
        texts = [[token for token in prompt[:start] if token is not None] for prompt in prompts]
        self._read_prompt(np.array(texts))
        writing = set(range(len(prompts)))
        for place in itertools.count(start):
            column = choose(self.logits()[:, -1, : self._vocabulary])
            for row in sorted(writing):
                prompt = prompts[row]
                if place < len(prompt) and (forced := prompt[place]) is not None:
                    column[row] = forced
                texts[row].append(int(column[row]))
                if place >= len(prompt) and (column[row] in ends or place + 1 >= len(prompt) + most):
                    writing.remove(row)
            if not writing:
                break
            self.feed(column[:, None])
        return texts

    def _read_prompt(self, tokens: np.ndarray) -> None:
        width = tokens.shape[1] if self._first.needs_whole_prompt else self._affordable(*tokens.shape)
        for start in range(0, tokens.shape[1], width):
            self.feed(tokens[:, start : start + width])

    def _affordable(self, rows: int, wanted: int) -> int:
        if not has_cache(self._step.signature):
            return wanted
        return max(min(wanted, _MOST_LOGITS // (rows * (self._vocabulary or 1))), 1)

    def _widest(self, wanted: int) -> int:
        graph = self._step if self.length else self._first
        signature = graph.signature
        # With cross-attention, the half of an export that takes a cache was traced on single tokens.
        traced_on_one = signature.with_role(Role.CROSS_PAST) and (
            self.length or not signature.with_role(Role.CACHE_BRANCH)
        )
        continues_a_batch = graph.buffers and len(self._tokens) > 1  # which older kernels do for single tokens only
        if traced_on_one or fixed_size(signature, Axis.LENGTH) == 1 or continues_a_batch:
            return 1
        return min(wanted, _RECURRENT_CHUNK) if self._step.signature.with_role(Role.STATE) else wanted

    def _run(self, tokens: np.ndarray, mask: np.ndarray) -> None:
        graph, before = self._step if self.length else self._first, self.length
        self._tokens = np.concatenate([self._tokens, tokens], axis=1) if before else tokens
        self._mask = np.concatenate([self._mask, mask], axis=1) if before else mask
        signature = graph.signature
        feeds = self._feeds(graph, self._tokens, self._mask, before if has_cache(signature) else 0)
        self.outputs = graph.run(feeds, hold=signature.outputs)
        self._logits, self._new = logits_of(signature) or "", tokens.shape[1]
        self._only_last |= self.outputs[self._logits].shape[1] < self._new
        for spec in self._step.signature.with_role(*CARRIED):
            # The cross-attention cache is computed once. Later steps give empty stand-ins for it, or nothing.
            is_final = spec.role is Role.CROSS_PAST and spec.name in self.carried
            if not is_final and (output := signature.output_for(spec.name)):
                self.carried[spec.name] = self.outputs[output]

    def _feeds(self, graph: LoadedGraph, tokens: np.ndarray, mask: np.ndarray, past: int) -> Feeds:
        ids, *types = token_inputs(graph.signature, Axis.LENGTH)
        feeds = {ids.name: tokens[:, past:]} | {spec.name: np.zeros_like(tokens[:, past:]) for spec in types}
        positions = np.maximum((mask != 0).cumsum(axis=1) - 1, 0)[:, past:]
        for spec in graph.signature.with_role(Role.MASK, Role.POSITIONS):
            if spec.axes in ((Axis.BATCH, Axis.TOTAL), (Axis.BATCH, Axis.LENGTH)):
                feeds[spec.name] = mask if spec.role is Role.MASK else positions
        for name in () if past else graph.buffers:
            _, heads, _, size = graph.session.inputs[name][1]
            feeds[name] = np.zeros((len(tokens), heads, self._capacity, size), np.float32)
        return completed(graph.signature, self.carried | feeds, past)
