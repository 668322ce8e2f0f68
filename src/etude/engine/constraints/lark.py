"""A constraint as a grammar in llguidance's dialect of Lark, within the markup of the model's turn."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from etude.core.constraint import Constraint, Schema, Tool
from etude.engine.constraints.value_grammar import Rules, bare_text, in_order, json_rule, regex_rule
from etude.engine.text.notation import JSON
from etude.engine.text.schemas import alternatives, type_of
from etude.engine.text.tool_parser import ADDRESS, PLAIN, CallSyntax, Value
from etude.engine.text.turn_parser import TurnSyntax
from etude.utils.errors import UsageError
from etude.utils.extras import need
from etude.utils.sequences import common_prefix


@dataclass(frozen=True)
class Frame:
    """The markup of a turn whose prompt has `begun` it.

    With no thought, `lead` stands before words and `call_lead` before a call. `call_end` is the token after
    calls, if words end with another.
    """

    turn: TurnSyntax = field(default_factory=TurnSyntax)
    calls: CallSyntax = PLAIN
    begun: str = ""
    lead: str = ""
    call_lead: str = ""
    call_end: str = ""


def check_constraint(constraint: Constraint) -> None:
    """Raise if it cannot be enforced. No tokenizer is needed."""
    matcher = need("llguidance", "tools").LLMatcher
    if problem := matcher.validate_grammar(matcher.grammar_from_lark(to_lark(constraint, Frame(), {}))):
        raise UsageError(f"Decoding cannot be held to this {_noun(constraint)}: {problem:.600}")


def to_lark(constraint: Constraint, frame: Frame, special: Mapping[str, int]) -> str:
    """`special` gives the ids of the tokens that text cannot spell."""
    rules = Rules(special)
    if constraint.tools:
        start = _CallGrammar(frame, rules, constraint.tools).start(
            constraint.kind == "required", constraint.answer
        )
    else:
        source = constraint.source
        body = regex_rule(source) if constraint.kind == "regex" else json_rule(json.loads(source), JSON)
        if not frame.lead and not frame.turn.trailer:
            return f"start: {body}"
        start = f"{rules.literal(frame.lead)} {rules.rule(body)} {rules.literal(frame.turn.trailer)}"
    return "\n".join([f"start: {start}", *rules.lines])


def _noun(constraint: Constraint) -> str:
    return "tool's schema" if constraint.tools else constraint.kind


class _CallGrammar:
    def __init__(self, frame: Frame, rules: Rules, tools: list[Tool]) -> None:
        self._frame, self._syntax, self._rules = frame, frame.calls, rules
        self._calls = {
            tool["name"]: rules.rule(self._call(tool["name"], tool["parameters"])) for tool in tools
        }

    def start(self, required: bool, answer: Schema | None) -> str:
        frame, syntax, turn, rules = self._frame, self._syntax, self._frame.turn, self._rules
        finish = rules.literal(syntax.finish + frame.call_end)
        if required:
            return f"{self._after(frame.call_lead + syntax.opening)} {finish}"
        rest = f"({self._after(syntax.between)})* {finish}" if syntax.between is not None else finish
        if answer is not None:
            value = rules.rule(json_rule(answer, JSON))
            typed = f"{rules.literal(frame.lead)} {value} {rules.literal(turn.trailer)}"
            return f"{typed} | {self._after(frame.call_lead + syntax.opening)} {rest}"
        words = rules.text_until(turn.trailer) if turn.trailer.strip() else "TEXT"
        if not turn.has_channels:
            body = f"{words} | {rules.text_until(syntax.opening)} {self._after('')} {rest}"
        else:
            body = (
                f"{rules.literal(turn.header)} {words} | {self._after(syntax.lead + syntax.opening)} {rest}"
            )
            if syntax.joint is not None:
                before, address, after = (syntax.joint + syntax.opening).partition(ADDRESS)
                said = f"{rules.literal(syntax.header)} {rules.text_until(before)}"
                body += f" | {said} {self._after(address + after)} {rest}"
        return self._with_thought(rules.rule(body))

    def _with_thought(self, body: str) -> str:
        """A reply may end within its thought, and then has no answer."""
        turn, begun, rules = self._frame.turn, self._frame.begun, self._rules
        closing = turn.closing if turn.has_channels else turn.marks[1]
        thought = f"(TEXT | {rules.text_until(closing)} {body})"
        if begun:
            return thought if turn.is_open(begun) else body
        if turn.has_channels:
            return f"{body} | {rules.literal(turn.opening)} {thought}" if turn.thinks else body
        # Marks that text can spell need no rule.
        marks = [rules.literal(mark) for mark in turn.marks if rules.plain_start(mark) != mark]
        return f"(TEXT ({' | '.join(marks)}))* {body}" if marks else body

    def _after(self, opening: str) -> str:
        """A call of any tool, with `opening` before its name."""
        literal = self._rules.literal
        options = [f"{literal(opening.replace(ADDRESS, name))} {call}" for name, call in self._calls.items()]
        return self._rules.rule(" | ".join(options))

    def _call(self, name: str, schema: Schema) -> str:
        syntax, rules = self._syntax, self._rules
        keys = in_order(schema["properties"], syntax.sorts)
        if syntax.values is None:
            ordered = {**schema, "properties": {key: schema["properties"][key] for key in keys}}
            arguments = rules.rule(json_rule({"additionalProperties": False, **ordered}, syntax.inner))
            return f"{rules.literal(name + syntax.middle)} {arguments} {rules.literal(syntax.closing)}"
        # From the last argument back: `rest` is one or more of those after it, and may be left out if `free`.
        rest, free = "", True
        for key in reversed(keys):
            given = self._argument(key, schema, rest, free)
            optional = key not in schema.get("required", ())
            rest, free = rules.rule(f"{given} | {rest}" if optional and rest else given), free and optional
        forms = [f"{rules.literal(name + syntax.middle)} {rest}"] if rest else []
        return " | ".join([*forms, rules.literal(name + syntax.closing)] if free else forms)

    def _argument(self, key: str, root: Schema, rest: str, free: bool) -> str:
        syntax, rules = self._syntax, self._rules
        assert syntax.values
        bare, other = syntax.values.get(True), syntax.values[False]

        def ending(around: Value, done: int = 0) -> str:
            endings = [f"{rules.literal(around.more[done:])} {rest}"] if rest else []
            return f"({' | '.join([*endings, rules.literal(around.last[done:])] if free else endings)})"

        options = alternatives(root["properties"][key], root)
        strings = [each for each in options if bare and type_of(each) == "string"]
        forms = []
        if others := [each for each in options if each not in strings]:
            value = rules.value({"anyOf": others}, root, syntax.outer, syntax.inner, syntax.sorts)
            forms.append(f"{rules.literal(key + other.before)} {value} {ending(other)}")
        for each in strings:
            assert bare
            if "const" in each:
                forms.append(
                    f"{rules.literal(key + bare.before)} {rules.literal(each['const'])} {ending(bare)}"
                )
                continue
            # What the two endings share may stop inside a special token.
            shared = rules.plain_start(bare.last)[: common_prefix(bare.more, bare.last)]
            text = rules.text_until(shared, bare_text(each))
            forms.append(f"{rules.literal(key + bare.before)} {text} {ending(bare, len(shared))}")
        return rules.rule(" | ".join(forms))
