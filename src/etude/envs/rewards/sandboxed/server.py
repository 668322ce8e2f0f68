"""Imports a verifier once, and then scores each request in a fork, so that no reply can affect the next.

Requests arrive as pickles. Each is answered with a line that holds a number, or nothing if none was given.
"""

import ctypes
import os
import pickle
import resource
import select
import signal
import struct
import sys
from collections.abc import Callable
from typing import Any

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
_SCORE = struct.Struct("d")


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    job = pickle.load(requests)
    sys.path += job["packages"]
    verifier: dict[str, Any] = {}
    exec(job["source"], verifier)
    os.dup2(nowhere, 2)
    if job["filter"]:
        _prctl(_PR_SET_DUMPABLE, 0)  # So that a fork cannot trace this process.
    os.write(answers, b"ready\n")
    while requests.peek(1):
        arguments = pickle.load(requests)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.close(requests.fileno())
                os.close(answers)
                _score(verifier["score"], arguments, job, writer)
            finally:
                os._exit(0)
        os.close(writer)
        given = os.read(reader, _SCORE.size) if select.select([reader], [], [], job["seconds"])[0] else b""
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.write(answers, b"%r\n" % _SCORE.unpack(given) if len(given) == _SCORE.size else b"\n")


def _score(
    score: Callable[..., float], arguments: tuple[object, ...], job: dict[str, Any], pipe: int
) -> None:
    for name, limit in job["limits"].items():
        try:
            resource.setrlimit(getattr(resource, name), (limit, limit))
        except ValueError:
            if sys.platform == "linux":
                raise
    if job["filter"]:
        rules = ctypes.create_string_buffer(job["filter"])
        program = struct.pack("HP", len(job["filter"]) // 8, ctypes.addressof(rules))
        _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program)
    os.write(pipe, _SCORE.pack(score(*arguments)))


def _prctl(*arguments: int | bytes) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(*arguments):
        raise OSError(ctypes.get_errno(), "prctl failed")


if __name__ == "__main__":
    main()
