"""A Modelfile for Ollama, whose templates are Go's. What joins two messages is found by rendering."""

import json
from collections.abc import Sequence

from etude.core.constraint import Tool
from etude.core.policy import Message
from etude.engine.text.chat import Chat
from etude.engine.text.template import result, said

_SYSTEM, _FIRST, _LAST = "SAMPLE-SYSTEM", "SAMPLE-FIRST", "SAMPLE-LAST"
_ASKED = {"role": "user", "content": _FIRST}


def modelfile(
    name: str, chat: Chat, system: str, tools: Sequence[Tool], temperature: float, context: int
) -> str:
    """`system` holds where a request has none. A request with tools is shown `tools`, whichever it sends."""
    tools = tools if chat.syntax.values is None else ()
    template = _Template(chat, tools)
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1, "repeat_penalty": 1, "num_ctx": context}
    lines = [f"FROM ./{name}", f'TEMPLATE """{template.opening(system)}{template.messages()}"""']
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in sampling.items()), ""])


class _Template:
    def __init__(self, chat: Chat, tools: Sequence[Tool]) -> None:
        self._chat, self._tools = chat, tools

    def opening(self, system: str) -> str:
        def start(tools: Sequence[Tool]) -> str:
            given = self._text([{"role": "system", "content": _SYSTEM}, _ASKED], tools).rpartition(_FIRST)[0]
            usual = self._text([*([{"role": "system", "content": system}] if system else []), _ASKED], tools)
            own = "{{ .System }}".join(map(_literal, given.split(_SYSTEM)))
            return _either(".System", own, _literal(usual.rpartition(_FIRST)[0]))

        return _either(".Tools", start(self._tools), start(())) if self._tools else start(())

    def messages(self) -> str:
        last_user = {"role": "user", "content": _LAST}
        to_user = self._between([{**_ASKED, "content": "?"}, said(_FIRST), last_user])
        to_reply, to_prompt = (
            self._between([_ASKED, said(_LAST), {**_ASKED, "content": "?"}]),
            self._between([_ASKED]),
        )
        calls = to_result = ""
        if self._tools:
            syntax, call = self._chat.syntax, ("sample_tool", {"key": _FIRST})
            before = [{**_ASKED, "content": "?"}, said(calls=[("sample_tool", {})])]
            first, second = ({**result(), "content": text} for text in (_FIRST, _LAST))
            to_reply = _either(
                'eq $last "tool"', self._between([*before, first, said(_LAST), last_user]), to_reply
            )
            to_prompt = _either('eq $last "tool"', self._between([*before, first]), to_prompt)
            after_call = self._between([before[0], said(calls=[call]), second], skip='"}' + syntax.closing)
            to_result = _either('eq $last "tool"', self._between([*before, first, second]), after_call)
            # Ollama takes the mark of a call from the plain text that follows `if .ToolCalls`.
            one = "{{ .Function.Name }}" + syntax.middle + "{{ .Function.Arguments }}" + syntax.closing
            later = _either("$n", _literal(syntax.between or ""), "")
            calls = (
                "{{ if .ToolCalls }}"
                + syntax.opening
                + "{{ range $n, $_ := .ToolCalls }}"
                + later
                + one
                + "{{ end }}{{ end }}"
            )
        body = _either(
            'eq .Role "user"', _either("$last", to_user, ""), _either('eq .Role "tool"', to_result, to_reply)
        )
        shown = _either('ne .Role "system"', body + "{{ .Content }}" + calls + "{{ $last = .Role }}", "")
        return "{{ $last := `` }}{{ range .Messages }}" + shown + "{{ end }}" + to_prompt

    def _between(self, messages: Sequence[Message], skip: str = "") -> str:
        """What follows the sample text that comes first, up to the last one or else through the prompt."""
        text = self._text(messages, self._tools).partition(_FIRST)[2].partition(_LAST)[0]
        return _literal(text.removeprefix(skip))

    def _text(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        return self._chat.decode(self._chat.prompt(messages, tools))


def _either(condition: str, then: str, otherwise: str) -> str:
    return f"{{{{ if {condition} }}}}{then}" + ("{{ else }}" + otherwise if otherwise else "") + "{{ end }}"


def _literal(text: str) -> str:
    """As a string of Go's, so that nothing in it can act in the template or end the Modelfile's quotes."""
    inner = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    return f'{{{{ "{inner}" }}}}' if text else ""
