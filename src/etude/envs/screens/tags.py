"""Replies of the form <think>...</think><answer>...</answer>."""

import re

_TAGGED = re.compile(r"\s*<think>[^<]*</think>\s*<answer>([^<]*)</answer>\s*")


def tagged_pattern(answer: str, think_chars: int) -> str:
    return f"<think>[^<]{{0,{think_chars}}}</think><answer>({answer})</answer>"


def answer_in(reply: str) -> str | None:
    """None unless the whole reply is well formed."""
    return found[1].strip() if (found := _TAGGED.fullmatch(reply)) else None
