"""Continuous batching: each round adds one token to every running reply, and finished replies leave."""

import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from etude.core.errors import EtudeError
from etude.core.policy import Answer, ContextFull, Reply, Request, Stop, Tokens, TokenSet
from etude.core.sequences import common_prefix
from etude.engine.budget import within_memory
from etude.engine.choices import ChoiceTrie
from etude.engine.distribution import Allowed, draw
from etude.engine.engine import Engine
from etude.engine.grammar import Matcher
from etude.engine.listing import drawn, options_of

MAX_RUNNING = 256
# How far forced tokens may take a reply under a grammar past its cap, to complete it.
MAX_CLOSING_TOKENS = 128


@dataclass(eq=False)
class _Row:
    """A reply in progress. It may grow to `room` tokens, and is charged `cost` tokens of the cache.

    `following` is what its constraint allows next, and `allowed` what it allowed at each of `ids`.
    """

    request: Request
    prompt: tuple[int, ...]
    trie: ChoiceTrie | None
    matcher: Matcher | None
    room: int
    rng: random.Random
    cost: int = 0
    ids: tuple[int, ...] = ()
    logprobs: list[float] = field(default_factory=list)
    allowed: list[TokenSet] = field(default_factory=list)
    following: Allowed = None
    cut: bool = False

    def add(self, token: int, logprob: float) -> None:
        self.ids += (token,)
        self.logprobs.append(logprob)
        if self.following is not None:
            self.allowed.append(self.following)
        if self.matcher:
            self.matcher.add(token)

    def add_forced(self) -> None:
        """Go on to the next decision. Under a grammar, a reply that has no room for one is closed."""
        while len(self.ids) < self.room + MAX_CLOSING_TOKENS:
            if self.matcher:
                self.following = self.matcher.allowed()
                if self.following and len(self.following) > 1 and len(self.ids) >= self.room:
                    self.following, self.cut = (self.matcher.closing_token(),), True
            elif self.trie:
                self.following = self.trie.allowed.get(self.ids)
            if not self.following or len(self.following) > 1:
                return
            self.add(self.following[0], 0.0)
        self.following, self.cut = None, self.matcher is not None and not self.matcher.ended


class LocalSampler:
    """`seconds` is the time that it has spent at work."""

    lockstep = True

    def __init__(self, engine: Engine) -> None:
        self.seconds = 0.0
        self._engine = engine
        self._waiting: deque[_Row] = deque()
        self._running: list[_Row] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        started = time.perf_counter()
        answers: list[Answer] = []
        rows, listed = [], []
        for request in requests:
            try:
                row = self._open(request)
            except EtudeError as error:
                answers.append((request, error))
                continue
            if row.trie and self._engine.scoring != "trie":
                listed.append(row)
            elif reply := self._finished(row):
                answers.append((request, reply))
            else:
                rows.append(row)
        for role in dict.fromkeys(row.request.role for row in listed):
            answers += self._pick_whole(role, [row for row in listed if row.request.role == role])
        self._waiting.extend(sorted(rows, key=lambda row: (row.request.role, row.prompt)))
        self._admit()
        if self._running:
            self._decode()
            replies = [(row, self._finished(row)) for row in self._running]
            self._running = [row for row, reply in replies if reply is None]
            answers += [(row.request, reply) for row, reply in replies if reply]
        self.seconds += time.perf_counter() - started
        return answers

    def keep_only(self, wanted: Callable[[Request], bool]) -> list[Request]:
        """Give up the other replies. Returns the requests that it had."""
        had = [row.request for row in (*self._running, *self._waiting)]
        self._running = [row for row in self._running if wanted(row.request)]
        self._waiting = deque(row for row in self._waiting if wanted(row.request))
        return had

    def texts_so_far(self, wanted: Callable[[Request], bool]) -> list[tuple[Request, str]]:
        """Of running replies, less what may yet turn out to be a stop string, a call or half a character."""
        found = []
        for row in self._running:
            request = row.request
            if wanted(request) and not row.trie and not (request.constraint and request.constraint.tools):
                text = self._engine.chat.decode(row.ids).rstrip("\ufffd")
                held = max(map(len, request.stop), default=1) - 1
                found.append((request, text[: max(len(text) - held, 0)]))
        return found

    def _open(self, request: Request) -> _Row:
        chat, limit = self._engine.chat, self._engine.context_limit
        constraint = request.constraint
        prompt = chat.prompt(request.messages, constraint.tools if constraint else ())
        trie = chat.trie(request.choices) if request.choices else None
        if len(prompt) + (trie.longest if trie else 1) > limit:
            raise ContextFull(
                f"a prompt of {len(prompt)} tokens leaves no room for a reply in a context of {limit}"
            )
        matcher = chat.grammar(constraint).matcher() if constraint and constraint.binds else None
        room = trie.longest if trie else min(request.max_tokens, limit - len(prompt))
        row = _Row(request, prompt, trie, matcher, room, random.Random(request.seed))
        row.add_forced()
        return row

    @torch.no_grad()
    def _pick_whole(self, role: str, rows: list[_Row]) -> list[Answer]:
        engine, tries = self._engine, [row.trie for row in rows if row.trie]
        version, options = engine.versions[role], [options_of(trie, engine.scoring) for trie in tries]
        turns = [
            Tokens(row.prompt, (), (), None, row.request.temperature, version, own)
            for row, own in zip(rows, options, strict=True)
        ]
        with engine.roles.use(role) as model:
            (logprobs,) = within_memory(engine.path, lambda: list(engine.over_options(model, turns)))
        picks = map(drawn, turns, logprobs, [row.rng for row in rows])
        return [
            (row.request, Reply(trie.complete[tokens.reply_ids], tokens=tokens))
            for row, trie, tokens in zip(rows, tries, picks, strict=True)
        ]

    def _admit(self) -> None:
        """Start waiting replies of one role while the cache can hold them to their ends."""
        used = sum(row.cost for row in self._running)
        while self._waiting and len(self._running) < MAX_RUNNING:
            row = self._waiting[0]
            row.cost = len(row.prompt) + row.room
            if self._running:
                last = self._running[-1]
                row.cost -= common_prefix(last.prompt, row.prompt)
                if last.request.role != row.request.role or used + row.cost > self._engine.path.capacity:
                    break
            used += row.cost
            self._running.append(self._waiting.popleft())

    @torch.no_grad()
    def _decode(self) -> None:
        engine, rows = self._engine, self._running
        role = rows[0].request.role
        contexts = [row.prompt + row.ids for row in rows]
        growing = any(row.trie is None for row in rows)
        with engine.roles.use(role) as model:
            extend = partial(engine.path.extend, model, contexts, (role, engine.versions[role]), growing)
            picks = draw(
                partial(engine.path.logits, model),
                within_memory(engine.path, extend),
                [row.following for row in rows],
                [row.request.temperature for row in rows],
                [row.rng.random() for row in rows],
            )
        for row, (token, logprob) in zip(rows, picks, strict=True):
            row.add(token, logprob)
            row.add_forced()

    def _finished(self, row: _Row) -> Reply | EtudeError | None:
        if row.matcher and row.matcher.error:
            return row.matcher.error
        ending = self._ending(row)
        if ending is None:
            return None
        request, (text, stop) = row.request, ending
        allowed = tuple(row.allowed) if row.trie or row.matcher else None
        version = self._engine.versions[request.role]
        tokens = Tokens(row.prompt, row.ids, tuple(row.logprobs), allowed, request.temperature, version)
        if request.constraint and request.constraint.kind != "none" and (tools := request.constraint.tools):
            text, calls = self._engine.chat.syntax.read(text, tools)
            return Reply(text, stop, tokens, calls)
        rest = self._engine.chat.decode(row.ids)[len(text) :] if stop == "stop" else ""
        return Reply(text, stop, tokens, stop_string=next(filter(rest.startswith, request.stop), None))

    def _ending(self, row: _Row) -> tuple[str, Stop] | None:
        if row.trie:
            return (row.trie.complete[row.ids], "end") if row.ids in row.trie.complete else None
        chat = self._engine.chat
        out_of_room: Stop = "length" if row.room == row.request.max_tokens else "context"
        if row.matcher:
            text = "" if row.following else chat.decode(row.ids[:-1] if row.matcher.ended else row.ids)
            return None if row.following else (text, out_of_room if row.cut else "end")
        if row.ids and row.ids[-1] in chat.stop_ids:
            return chat.decode(row.ids[:-1]), "end"
        if row.request.stop:
            text = chat.decode(row.ids)
            if found := [text.index(stop) for stop in row.request.stop if stop in text]:
                return text[: min(found)], "stop"
        if len(row.ids) == row.room:
            return chat.decode(row.ids), out_of_room
        return None
