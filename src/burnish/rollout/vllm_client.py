"""The HTTP client of a vLLM server."""

import json
import math
import os
import re
import ssl
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Thread
from typing import Any

import httpx

from burnish.utils import RunError, first_line

Reply = tuple[int, object]  # the status, with the JSON reply or the reason for a failure
_ATTEMPTS = 3
_SECONDS_BETWEEN_ATTEMPTS = 1.0
_SECONDS_BETWEEN_HEALTH_CHECKS = 30.0
_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1, so that it can reload weights."
_LORA_MODE = "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
_LORA_RANK = "Start it with a --max-lora-rank of at least the adapter's rank, such as 32, 64, 128 or 256."
_ADVICE_ON_404 = {"/collective_rpc": _DEV_MODE, "/reset_prefix_cache": _DEV_MODE, "/v1/load_lora_adapter": _LORA_MODE}


class VLLMClient:
    """Sends JSON requests. It uses no proxy and follows no redirect, so the API key goes only to `url`.

    `timeout` is how long the server may be down. A request may take any time while /health answers.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._timeout = timeout
        self._pending: set[Future[Reply]] = set()
        limits = httpx.Limits(max_keepalive_connections=0)  # An idle connection would go stale during a training step.
        self._http = httpx.Client(limits=limits, trust_env=False, verify=ssl.create_default_context())

    def wait_until_up(self) -> None:
        """Wait for the server, which may still be loading its model."""
        deadline = time.monotonic() + self._timeout
        while (reply := self._check_health())[0] >= 300:
            if time.monotonic() >= deadline:
                raise self.error(f"did not come up within {self._timeout:g} s: {reply[1]}.")
            time.sleep(_SECONDS_BETWEEN_ATTEMPTS)

    def request(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        """POST `body`, or GET without one, and return the JSON reply. Retry failures that may pass."""
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt * _SECONDS_BETWEEN_ATTEMPTS)
            status, reply = self._send_while_healthy(path, body)
            if status < 300:
                return reply
            if "max_lora_rank" in str(reply):  # Its status depends on vLLM's version.
                raise self.error(f"refused the adapter: {reply}. {_LORA_RANK}")
            if status < 500 and status != 429:
                advice = _ADVICE_ON_404.get(path, "") if status == 404 else ""
                raise self.error(f"refused {path}: {reply}. {advice}".strip())
        raise self.error(f"failed {_ATTEMPTS} times at {path}: {reply}.")

    def cancel_requests(self) -> None:
        """Stop other threads from waiting for their replies, which would keep an interrupted process alive."""
        for reply in self._pending.copy():
            reply.cancel()

    def error(self, problem: str) -> RunError:
        """Return an error that names the server. `problem` is the rest of the sentence."""
        return RunError(f"The vLLM server at {self.url} {problem}")

    def _send_while_healthy(self, path: str, body: Mapping[str, object] | None) -> Reply:
        reply: Future[Reply] = Future()

        def send() -> None:
            with suppress(InvalidStateError):  # The request was cancelled.
                try:
                    reply.set_result(self._send(path, body, math.inf))
                except Exception as error:  # The thread that waits raises it.
                    reply.set_exception(error)

        self._pending.add(reply)
        reply.add_done_callback(self._pending.discard)
        Thread(target=send, daemon=True).start()
        last_seen = time.monotonic()
        while True:
            with suppress(TimeoutError):
                return reply.result(min(self._timeout, _SECONDS_BETWEEN_HEALTH_CHECKS))
            status, reason = self._check_health()
            if status < 300:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen >= self._timeout and not reply.done():
                raise self.error(f"did not answer {path}, and /health has failed for {self._timeout:g} s: {reason}.")

    def _check_health(self) -> Reply:
        return self._send("/health", None, self._timeout)

    def _send(self, path: str, body: Mapping[str, object] | None, seconds: float) -> Reply:
        """Send one request, and wait so many `seconds` for its reply. No usable reply counts as 503."""
        key = os.environ.get("VLLM_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        deadline = time.monotonic() + seconds
        timeout = httpx.Timeout(None if math.isinf(seconds) else seconds, connect=self._timeout)
        content = bytearray()
        method = "GET" if body is None else "POST"
        try:
            with self._http.stream(method, self.url + path, json=body, headers=headers, timeout=timeout) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if time.monotonic() > deadline:  # httpx's own timeout starts again with every chunk.
                        raise TimeoutError
            status = response.status_code
            if not response.is_success:
                return status, f"{status} {content[:400].decode(errors='replace').strip() or response.reason_phrase}"
            return status, json.loads(content) if "json" in response.headers.get("Content-Type", "") else None
        except (httpx.TimeoutException, TimeoutError):
            return 503, "no answer within vllm_server_timeout"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            return 503, re.sub(r"^\[Errno -?\d+\] ", "", first_line(error))
