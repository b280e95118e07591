"""Compiles the kernels, keeps the results in the cache, and loads them."""

import ctypes
import hashlib
import math
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

from burnish.utils import first_line, io, logger
from burnish.utils.cache_folder import cache_folder
from burnish.utils.threads import run_in_thread

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LARGE_BYTES, _ALIGNMENT = 1 << 22, 64
_FOLDER = Path(__file__).parent
_FLAGS = "-O3 -march=native -fopenmp -fno-math-errno -fno-trapping-math -shared -fPIC"
# torch's own choice of instructions is followed, which ATEN_CPU_CAPABILITY can lower.
_CAPABILITY_FLAGS = {"AVX512": "-mprefer-vector-width=512", "AVX2": "-mno-avx512f"}
# A fused multiply-add would round a gradient that is clipped in the kernel otherwise than one that was clipped before.
_OWN_FLAGS = {"optimizer": "-ffp-contract=off"}


def _run_compiler(*arguments: str | Path) -> str:
    flags = f"{_FLAGS} {_CAPABILITY_FLAGS.get(torch.backends.cpu.get_cpu_capability(), '')}".split()
    command = [*shlex.split(os.environ.get("CC", "cc")), *flags, *arguments]
    process = subprocess.run(command, input="", capture_output=True, text=True)
    if process.returncode:
        raise OSError(process.stderr)
    return process.stdout


@cache
def macros() -> str:
    """Return the compiler's macros, which name its version and the CPU's instructions, or "" without a compiler."""
    try:
        return _run_compiler("-dM", "-E", "-include", "omp.h", "-x", "c", "-")
    except (OSError, ValueError) as error:
        logger.info(f"The CPU's kernels need a C compiler with OpenMP, and torch's are slower: {first_line(error)}.")
        return ""


@cache
def library(name: str, dtype: torch.dtype) -> ctypes.CDLL:
    """Load the functions of one C file. Their argument types are read from the source."""
    source, flags = _FOLDER / f"{name}.c", [f"-DDTYPE={DTYPES.index(dtype)}", *_OWN_FLAGS.get(name, "").split()]
    texts = [path.read_text(encoding="utf-8") for path in (source, *sorted(_FOLDER.glob("*.h")))]
    key = hashlib.sha256(repr([texts, _FLAGS, flags, sorted(macros().splitlines())]).encode()).hexdigest()[:32]
    loaded = _load(f"kernels-{name}-{key}.so", [*flags, source])
    for function, parameters in re.findall(r"^void (\w+)\((.*?)\)", texts[0], re.MULTILINE | re.DOTALL):
        getattr(loaded, function).argtypes = list(map(_argument_type, parameters.split(",")))
    return loaded


def _load(file_name: str, arguments: list[str | Path]) -> ctypes.CDLL:
    folder = cache_folder()
    with suppress(OSError):
        # The folder may be shared, and another user's file could run any code. Windows has no user ids.
        if folder and (not hasattr(os, "getuid") or (folder / file_name).stat().st_uid == os.getuid()):
            return ctypes.CDLL(str(folder.absolute() / file_name))
    with TemporaryDirectory(prefix="kernels-", dir=folder, ignore_cleanup_errors=True) as staging:
        built = Path(staging, file_name).absolute()
        _run_compiler(*arguments, "-o", built, "-lm")
        loaded = ctypes.CDLL(str(built))
        with suppress(OSError):
            if folder:
                io.sync(built)
                built.replace(folder / file_name)
        return loaded


def _argument_type(parameter: str) -> type:
    return ctypes.c_void_p if "*" in parameter else ctypes.c_double if "double" in parameter else ctypes.c_int64


def passes(what: str, check: Callable[[], bool]) -> bool:
    """Return whether there is a compiler, and some kernels compile and give torch's results in `check`."""
    if not macros():
        return False
    try:
        # A new thread has none of the caller's modes, such as autocast or the hooks of activation checkpointing.
        if run_in_thread(check).result():
            return True
        problem = "the results differ from torch's"
    except Exception as error:  # A compiler can fail in any way.
        problem = first_line(error)
    logger.info(f"The kernel in C for {what} is not used, which is slower: {problem}.")
    return False


def is_plain(tensor: Tensor) -> bool:
    """Return whether C can read the tensor through its pointer and its strides."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not torch.compiler.is_compiling()


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def dense_rows(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if the values of a row are not neighbours in memory."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def is_near(actual: Tensor, expected: Tensor) -> bool:
    """Return whether a kernel's result is the expected one, to the rounding of its dtype."""
    tolerance = max(4 * torch.finfo(actual.dtype).eps, 1e-5)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def new_empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Return a contiguous tensor for a kernel's result. A large one gets its memory from NumPy.

    torch asks for aligned memory, for which glibc cannot reuse a freed block of the very same size. The heap would then
    grow with every layer of a long row.
    """
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    if (count := math.prod(shape)) * dtype.itemsize < _LARGE_BYTES:
        return like.new_empty(shape, dtype=dtype)
    memory = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    values = torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % _ALIGNMENT)
    return values.view(shape).data  # Autograd forbids changing a view in place.
