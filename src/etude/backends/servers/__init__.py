"""Inference servers that sample for a run: token ids in and out, with the learner's weights."""

from etude.backends.servers.server import Server
from etude.backends.servers.sglang import SgLang
from etude.backends.servers.vllm import Vllm


def open_server(address: str) -> Server:
    """`address` is `vllm@URL` or `sglang@URL`."""
    kind, _, url = address.partition("@")
    return {"vllm": Vllm, "sglang": SgLang}[kind](url)
