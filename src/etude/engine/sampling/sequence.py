"""A reply in progress: what may come next, and when it is over. Whoever runs the model adds the tokens."""

from dataclasses import replace

from etude.core.policy import ContextFull, Reply, Request, Stop, Tokens, TokenSet, learner_of
from etude.engine.text.chat import Chat
from etude.utils.errors import EtudeError

# How far forced tokens may take a reply under a grammar past its cap, to complete it.
MAX_CLOSING_TOKENS = 128


class SequenceState:
    """It may grow to `room` tokens.

    `following` is what its constraint allows next, or None for anything.
    """

    def __init__(self, request: Request, chat: Chat, limit: int) -> None:
        self.request, self._chat, constraint = request, chat, request.constraint
        self.prompt = chat.prompt(request.messages, constraint.tools if constraint else ())
        self._begun = chat.begun(self.prompt)
        self.trie = chat.trie(request.choices, self._begun) if request.choices else None
        self.prompt = chat.before_choices(self.prompt) if self.trie else self.prompt
        if len(self.prompt) + (self.trie.longest if self.trie else 1) > limit:
            raise ContextFull(
                f"a prompt of {len(self.prompt)} tokens leaves no room for a reply in a context of {limit}"
            )
        self.grammar = chat.grammar(constraint, self._begun) if constraint and constraint.binds else None
        self.room = self.trie.longest if self.trie else min(request.max_tokens, limit - len(self.prompt))
        self.ids: list[int] = []
        self.following: TokenSet | None = None
        self._matcher = self.grammar.matcher() if self.grammar else None
        self._logprobs: list[float] = []
        self._allowed: list[TokenSet] = []
        self._cut = False
        self._add_forced()

    def add(self, token: int, logprob: float) -> None:
        """And whatever the constraint then forces."""
        if self._matcher or self.trie:
            self._append(token, logprob)
            self._add_forced()
        else:
            self.ids.append(token)
            self._logprobs.append(logprob)

    def finished(self, version: int) -> Reply | EtudeError | None:
        if self._matcher and self._matcher.error:
            return self._matcher.error
        ending = self._ending()
        if ending is None:
            return None
        request, (text, stop) = self.request, ending
        allowed = tuple(self._allowed) if self.trie or self._matcher else None
        tokens = Tokens(
            self.prompt,
            tuple(self.ids),
            tuple(self._logprobs),
            allowed,
            request.temperature,
            version,
            learner=learner_of(request.role),
        )
        rest = self._chat.written(self.ids)[len(text) :] if stop == "stop" else ""
        found = next(filter(rest.startswith, request.stop), None)
        return replace(self.read(text), stop=stop, tokens=tokens, stop_string=found)

    def read(self, text: str, whole: bool = True) -> Reply:
        """The thought, answer and calls in `text`, which is the `whole` turn or its beginning."""
        constraint = self.request.constraint
        tools = constraint.tools if constraint and constraint.kind != "none" else []
        if self.trie:
            return Reply(text)
        if self.grammar and not tools:
            frame = self.grammar.frame
            return Reply(text[len(frame.lead) :].removesuffix(frame.turn.trailer))
        forced = self.grammar if constraint and (constraint.kind == "required" or constraint.answer) else None
        return self._chat.renderer.read(text, forced.frame.begun if forced else self._begun, tools, whole)

    def _append(self, token: int, logprob: float) -> None:
        self.ids.append(token)
        self._logprobs.append(logprob)
        if self.following is not None:
            self._allowed.append(self.following)
        if self._matcher:
            self._matcher.add(token)

    def _add_forced(self) -> None:
        """Go on to the next decision. Under a grammar, a reply that has no room for one is closed."""
        while len(self.ids) < self.room + MAX_CLOSING_TOKENS:
            if self._matcher:
                self.following = self._matcher.allowed()
                if self.following and len(self.following) > 1 and len(self.ids) >= self.room:
                    self.following, self._cut = (self._matcher.closing_token(),), True
            elif self.trie:
                self.following = self.trie.allowed.get(tuple(self.ids))
            if not self.following or len(self.following) > 1:
                return
            self._append(self.following[0], 0.0)
        self.following, self._cut = None, self._matcher is not None and not self._matcher.ended

    def _ending(self) -> tuple[str, Stop] | None:
        chat, ids = self._chat, self.ids
        if self.trie:
            choice = self.trie.complete.get(tuple(ids))
            return None if choice is None else (choice, "end")
        out_of_room: Stop = "length" if self.room == self.request.max_tokens else "context"
        if self._matcher:
            text = "" if self.following else chat.written(ids[:-1] if self._matcher.ended else ids)
            return None if self.following else (text, out_of_room if self._cut else "end")
        if ids and ids[-1] in chat.stop_ids:
            return chat.written(ids[:-1]), "end"
        if self.request.stop and ids and self._may_end_stop_string(ids[-1]):
            text = chat.written(ids)
            if found := [text.index(stop) for stop in self.request.stop if stop in text]:
                return text[: min(found)], "stop"
        if len(ids) == self.room:
            return chat.written(ids), out_of_room
        return None

    def _may_end_stop_string(self, token: int) -> bool:
        """It spares decoding the whole reply in every round. A token may hold just part of a character."""
        piece = self._chat.piece(token)
        return "\ufffd" in piece or any(stop[-1:] in piece for stop in self.request.stop)
