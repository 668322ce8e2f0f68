"""Continuous batching: each round adds one token to every running reply, and finished replies leave."""

import random
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch

from etude.core.policy import ACTOR, WHOLE, Answer, Reply, Request, Tokens, learner_of
from etude.engine.device.budget import within_memory
from etude.engine.engine import Engine
from etude.engine.logprobs.choice_scoring import options_of
from etude.engine.logprobs.draw import draw, draw_choices, truncated
from etude.engine.logprobs.scorer import Scorer
from etude.engine.model.multi_lora import tagged
from etude.engine.sampling.sequence import SequenceState
from etude.utils.errors import EtudeError
from etude.utils.sequences import common_prefix


class _Row(SequenceState):
    """In the cache it has `shared` tokens, or more, in common with the row before it."""

    def __init__(self, request: Request, engine: Engine) -> None:
        super().__init__(request, engine.chat, engine.context_limit)
        self.rng = random.Random(request.seed)
        self.length_limit, self.shared = len(self.prompt) + self.room, 0
        # A teacher or a judge has one set of weights, whoever it speaks for.
        self.role = request.role if request.role in engine.bodies else ACTOR
        self.sequence = tagged(
            self.prompt, engine.multi_lora.names.index(self.role) if engine.multi_lora else 0
        )
        self.sequence.ids.extend(self.ids)


class LocalSampler:
    """`seconds` is the time that it has spent at work. Only on a CPU do equal batches round alike."""

    def __init__(self, engine: Engine) -> None:
        self.seconds = 0.0
        self.lockstep = engine.hardware.device.type == "cpu"
        self._engine = engine
        self._waiting: deque[_Row] = deque()
        self._running: list[_Row] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def cache_tokens(self) -> int:
        return self._engine.runner.capacity

    def prompt_of(self, request: Request) -> Sequence[int]:
        return self._engine.chat.prompt(
            request.messages, request.constraint.tools if request.constraint else ()
        )

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        started = time.perf_counter()
        answers: list[Answer] = []
        rows, listed = [], []
        for request in requests:
            try:
                row = _Row(request, self._engine)
            except EtudeError as error:
                answers.append((request, error))
                continue
            if row.trie and self._engine.scoring != "trie":
                listed.append(row)
            elif reply := row.finished(self._engine.versions[row.role]):
                answers.append((request, reply))
            else:
                rows.append(row)
        for role in dict.fromkeys(row.role for row in listed):
            answers += self._pick_whole(role, [row for row in listed if row.role == role])
        self._waiting.extend(sorted(rows, key=lambda row: (row.role, row.prompt)))
        self._admit()
        if self._running:
            answers += self._decode()
        self.seconds += time.perf_counter() - started
        return answers

    def keep_only(self, wanted: Callable[[Request], bool]) -> list[Request]:
        """Give up the other replies. Returns the requests that it had."""
        had = [row.request for row in (*self._running, *self._waiting)]
        self._keep([wanted(row.request) for row in self._running])
        self._waiting = deque(row for row in self._waiting if wanted(row.request))
        return had

    def texts_so_far(self, wanted: Callable[[Request], bool]) -> list[tuple[Request, Reply]]:
        """Of running replies, less what may yet turn out to be a stop string, a call or half a character."""
        found = []
        for row in self._running:
            request = row.request
            if wanted(request) and not row.trie and not (request.constraint and request.constraint.tools):
                text = self._engine.chat.written(row.ids).rstrip("\ufffd")
                held = max(map(len, request.stop), default=1) - 1
                found.append((request, row.read(text[: max(len(text) - held, 0)], whole=False)))
        return found

    @torch.no_grad()
    def _pick_whole(self, role: str, rows: list[_Row]) -> list[Answer]:
        engine, tries = self._engine, [row.trie for row in rows if row.trie]
        version, options = engine.versions[role], [options_of(trie, engine.scoring) for trie in tries]
        turns = [
            Tokens(row.prompt, (), (), None, row.request.temperature, version, own, learner_of(role))
            for row, own in zip(rows, options, strict=True)
        ]
        with engine.roles.use(role) as model:
            scorer = Scorer(engine.runner, model)
            (logprobs,) = within_memory(engine.runner, lambda: list(scorer.over_options(turns)))
        logprobs = [
            own
            if row.request.truncation == WHOLE
            else truncated(own[None], [row.request.truncation])[0].log_softmax(0)
            for row, own in zip(rows, logprobs, strict=True)
        ]
        picks = draw_choices(turns, logprobs, [row.rng for row in rows])
        return [
            (row.request, Reply(trie.complete[tuple(tokens.reply_ids)], tokens=tokens))
            for row, trie, tokens in zip(rows, tries, picks, strict=True)
        ]

    def _admit(self) -> None:
        """Start waiting replies while the cache can hold them to their ends. Roles may have to take turns."""
        if not self._waiting:
            return
        used = sum(row.length_limit - row.shared for row in self._running)
        while self._waiting and len(self._running) < self._engine.runner.max_running:
            row = self._waiting[0]
            last = self._running[-1] if self._running else None
            if last and last.role != row.role and not self._engine.multi_lora:
                break
            row.shared = common_prefix(last.prompt, row.prompt) if last and last.role == row.role else 0
            used += row.length_limit - row.shared
            if last and used > self.cache_tokens:
                break
            self._running.append(self._waiting.popleft())

    def _keep(self, staying: Sequence[bool]) -> None:
        """A row takes over the charge for what it shared with one that leaves."""
        rows, self._running, least = self._running, [], None
        for row, stays in zip(rows, staying, strict=True):
            least = row.shared if least is None else min(least, row.shared)
            if stays:
                row.shared, least = least, None
                self._running.append(row)

    @torch.no_grad()
    def _decode(self) -> list[Answer]:
        engine, rows = self._engine, self._running
        role = rows[0].role
        growing = any(row.trie is None for row in rows)
        weights: Hashable = (role, engine.versions[role])
        if engine.multi_lora:
            role, weights = ACTOR, tuple(engine.versions[name] for name in engine.multi_lora.names)
        with engine.roles.use(role) as model:
            extend = partial(engine.runner.extend, model, [row.sequence for row in rows], weights, growing)
            picks = draw(
                partial(engine.runner.logits, model),
                within_memory(engine.runner, extend),
                [row.following for row in rows],
                [row.request.temperature for row in rows],
                [row.rng.random() for row in rows],
                [row.request.truncation for row in rows],
            )
        for row, (token, logprob) in zip(rows, picks, strict=True):
            known = len(row.ids)
            row.add(token, logprob)
            row.sequence.ids.fromlist(row.ids[known:])
        replies = [row.finished(engine.versions[row.role]) for row in rows]
        answers = [(row.request, reply) for row, reply in zip(rows, replies, strict=True) if reply]
        if answers:
            self._keep([reply is None for reply in replies])
        return answers
