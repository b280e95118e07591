"""Talking to a vLLM server, with bounded waits."""

import json
import os
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from burnish.core.errors import RunError, first_line

_ATTEMPTS = 3
_SECONDS_BETWEEN_ATTEMPTS = 1.0
_ADVICE_IF_MISSING = {
    "/collective_rpc": "Start it with VLLM_SERVER_DEV_MODE=1, so that it can reload weights.",
    "/reset_prefix_cache": "Start it with VLLM_SERVER_DEV_MODE=1, so that it can reload weights.",
    "/v1/load_lora_adapter": "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
}


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self._opener = build_opener(ProxyHandler({}))

    def wait_until_up(self) -> None:
        """It may still be loading its model."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self._once("/health", None)
                return
            except (OSError, HTTPException, ValueError) as error:
                if time.monotonic() >= deadline:
                    raise self.error(f"did not come up within {self._timeout:g} s: {_reason(error)}.") from None
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt * _SECONDS_BETWEEN_ATTEMPTS)
            try:
                return self._once(path, body)
            except (OSError, HTTPException, ValueError) as error:
                reason, code = _reason(error), getattr(error, "code", 500)
                if code < 500 and code != 429:
                    advice = _ADVICE_IF_MISSING.get(path, "") if code == 404 else ""
                    raise self.error(f"refused {path}: {reason}. {advice}".strip()) from None
        raise self.error(f"failed {_ATTEMPTS} times at {path}: {reason}.")

    def error(self, what: str) -> RunError:
        return RunError(f"The vLLM server at {self.url} {what}")

    def _once(self, path: str, body: dict[str, Any] | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        deadline, answer = time.monotonic() + self._timeout, bytearray()
        with self._opener.open(request, timeout=self._timeout) as response:
            while part := response.read1(1 << 20):  # the socket's own timeout starts again with each byte
                answer += part
                if time.monotonic() > deadline:
                    raise TimeoutError
            return json.loads(answer) if "json" in response.headers.get_content_type() else None


def _reason(error: Exception) -> str:
    if isinstance(error, HTTPError):
        return f"{error.code} {error.read1(400).decode(errors='replace').strip() or error.reason}"
    cause = getattr(error, "reason", error)
    if isinstance(cause, TimeoutError):
        return "no answer within vllm_server_timeout"
    return getattr(cause, "strerror", None) or first_line(error)
