"""Runs llama.cpp's programs so that none outlives the export, even if that is killed."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import torch

from burnish.utils import RunError, first_line

INSTALL = "Install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
CONTEXT = 512
_TIMEOUT = 1800  # A large model on a slow CPU takes minutes to load, or to read a prompt.
# It runs a command until its own stdin closes, which the system also does when the export is killed.
_SUPERVISOR = """
import os, subprocess, sys, threading
program = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), program.kill()), daemon=True).start()
try:
    sys.exit(program.wait())
finally:
    program.kill()
"""


class ServerError(RunError):
    """llama-server has refused a request."""


def is_installed(program: str) -> bool:
    """Return whether a program is on the PATH."""
    return shutil.which(program) is not None


@contextmanager
def _running(program: str, arguments: list[object], log: Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    """llama.cpp also takes its flags from variables. The user's would change what is checked, or who can connect."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")} | variables
    command = [sys.executable, "-I", "-S", "-c", _SUPERVISOR, shutil.which(program) or program, *map(str, arguments)]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env) as process,
    ):
        yield process


def _failure(what: str, log: Path) -> RunError:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    errors = [line for line in lines if any(word in line.lower() for word in ("error", "failed", "assert"))]
    reason = (errors or lines[-1:] or ["it gave no reason"])[0].strip()[:300].rstrip(".")
    suspect = "the chat template" if "template" in " ".join(errors) else "the free disk space"
    return RunError(f"{what}, so nothing was exported: {reason}. Check {suspect} and llama.cpp's version.")


def quantize(source: Path, target: Path, quantization: str) -> None:
    """Write a quantized copy of a GGUF file with llama-quantize."""
    log = target.with_suffix(".log")
    with _running("llama-quantize", [source, target, quantization.upper()], log) as process:
        if process.wait() or not target.exists():
            raise _failure("llama-quantize failed", log)


class Server:
    """The requests that the check makes of llama-server."""

    def __init__(self, client: httpx.Client, log: Path) -> None:
        self._client, self._log = client, log

    def _post(self, path: str, **body: Any) -> Any:
        try:
            response = self._client.post(path, json=body)
        except httpx.HTTPError as error:
            raise _failure(f"llama-server stopped answering ({first_line(error)})", self._log) from None
        if not response.is_success:
            raise ServerError(f"llama-server refused {path}, so nothing was exported: {response.text[:400]}")
        return response.json()

    def render(self, chat: list[Any], **options: Any) -> str:
        """Return the prompt that the file's template makes of a chat."""
        return self._post("/apply-template", messages=chat, **options)["prompt"]

    def tokenize(self, text: str) -> list[int]:
        """Return the ids that llama.cpp gives a prompt."""
        return self._post("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def force(self, ids: list[int], token: int, **options: Any) -> dict[str, Any]:
        """Return the completion of `ids` that is made to consist of `token`."""
        return self._post("/completion", prompt=ids, n_predict=1, temperature=0, logit_bias=[[token, 1e6]], **options)


@contextmanager
def serving(file: Path) -> Iterator[Server]:
    """Serve a file on the loopback address. It runs on the CPU with an fp32 cache, so that little is rounded."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    arguments: list[object] = ["--model", file, "--host", "127.0.0.1", "--port", port, "--jinja", "--no-warmup"]
    arguments += ["--ctx-size", CONTEXT, "--parallel", 1, "--threads", torch.get_num_threads(), "--device", "none"]
    arguments += ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    log, key = file.with_suffix(".log"), secrets.token_hex()
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {key}"}
    with (
        _running("llama-server", arguments, log, LLAMA_API_KEY=key) as process,
        httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT, trust_env=False) as client,
    ):
        deadline = time.monotonic() + _TIMEOUT
        while not _is_ready(client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure("llama-server cannot load the file", log)
            time.sleep(0.05)
        yield Server(client, log)


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.HTTPError):
        return client.get("/health", timeout=5).is_success
    return False
