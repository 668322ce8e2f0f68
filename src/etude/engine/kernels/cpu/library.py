"""Compiles and calls the C sources of this folder."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from etude.utils.files import cache_folder

DTYPES = (torch.float32, torch.bfloat16)
SOURCES = Path(__file__).parent
FLAGS = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC"]
_NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"

Argument = Tensor | int | float | None


@cache
def library() -> ctypes.CDLL | None:
    """None without GCC or Clang, and on Windows."""
    compiler = os.environ.get("CC") or "cc"
    if sys.platform == "win32" or compiler == "none":
        return None
    try:
        kernels = _load([*shlex.split(compiler), _NATIVE, *FLAGS])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        logging.getLogger("etude").warning(
            f"Warning: The CPU kernels could not be built with {compiler}, so PyTorch does their work more "
            f"slowly. CC=none skips the attempt. The reason: {str(reason).strip():.1000}"
        )
        return None
    kernels.use_threads(ctypes.CDLL(torch._C.__file__).torch_parallel_for)
    return kernels


def _load(command: list[str]) -> ctypes.CDLL:
    """From the user's cache, or else built now and put there if that folder can be written."""
    name = f"kernels-{_fingerprint(command)}.so"
    with suppress(OSError, RuntimeError):
        return ctypes.CDLL(str(cache_folder() / name))
    with tempfile.TemporaryDirectory(prefix="etude-") as folder:
        built = Path(folder, name)
        _run([*command, "-shared", *sorted(SOURCES.glob("*.c")), "-o", built, "-lm"])
        with suppress(OSError, RuntimeError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            # Another process sees all of the file or none.
            with tempfile.TemporaryDirectory(dir=cache_folder()) as beside:
                os.replace(shutil.copy(built, beside), cache_folder() / name)
        return ctypes.CDLL(str(built))


def _fingerprint(command: list[str]) -> str:
    """The predefined macros name the compiler's version and each instruction set of this processor."""
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    sources = [file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(repr((command, macros, sources, platform.libc_ver())).encode()).hexdigest()[:32]


def _run(command: list[str | Path]) -> str:
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=120)
    return done.stdout


def takes(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in DTYPES and library() is not None


class Packed:
    """Arguments that serve many calls."""

    def __init__(self, *arguments: Argument) -> None:
        # A parameter could be given other memory, and then nothing would keep the old alive.
        self.arguments = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        self.fields = _pack(arguments)


def call(name: str, *arguments: Argument, more: Sequence[Packed] = ()) -> None:
    """The kernel's struct has the number of threads, and then all these. Tensors must be contiguous."""
    fields = _pack((torch.get_num_threads(), *arguments))
    getattr(library(), name)(b"".join([fields, *(each.fields for each in more)]))


def _pack(arguments: Sequence[Argument]) -> bytes:
    layout, values = "", list[float]()
    for argument in arguments:
        layout += "d" if type(argument) is float else "q"
        if isinstance(argument, Tensor):
            assert argument.is_contiguous()
            values.append(argument.data_ptr())
        else:
            values.append(argument or 0)
    return struct.pack(layout, *values)
