"""Talking to a vLLM server, with bounded waits."""

import json
import os
import shutil
import time
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as URLRequest

import numpy as np
import torch
from peft import PeftModel

from burnish.config.online import SamplingConfig
from burnish.data.chat import template_arguments
from burnish.data.images import LazyImage
from burnish.data.sequence import TokenSequence
from burnish.distributed.sharding import to_local
from burnish.distributed.world import run_on_main, world_group
from burnish.models.causal_lm import CausalLM
from burnish.models.policy import Policy
from burnish.models.probes import eval_mode
from burnish.rollout.sampling import Completion, SamplingParams, SamplingRequest
from burnish.utils.errors import InputError, RunError, first_line
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.io import report_write_errors

_ATTEMPTS = 3
_SECONDS_BETWEEN_ATTEMPTS = 1.0
_ADVICE_IF_MISSING = {
    "/collective_rpc": "Start it with VLLM_SERVER_DEV_MODE=1, so that it can reload weights.",
    "/reset_prefix_cache": "Start it with VLLM_SERVER_DEV_MODE=1, so that it can reload weights.",
    "/v1/load_lora_adapter": "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
}


class VLLMClient:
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
        request = URLRequest(self.url + path, data, {"Content-Type": "application/json"})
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


_MOST_REQUESTS = 64  # in flight
_PROBE_TEXT, _PROBE_TOKENS = "A quick check: 12 plus 30 is 42, naturally.", 16
_TOLERATED_GAP = 0.15  # in the mean log-prob of a token; bf16 alone gives a few hundredths
_VISIBLE_CHANGE = 0.02


class VLLMSampler:
    """All ranks call it together, and the first does the talking."""

    def __init__(self, policy: Policy, model: CausalLM, args: SamplingConfig, state: Any) -> None:
        self._policy, self._model, self._state = policy, model, state
        self._server = VLLMClient(args.server_url or "", args.vllm_server_timeout)
        self._folder = Path(args.output_dir, "vllm").resolve()
        self._version: tuple[int, str] | None = None
        self._probed: tuple[np.ndarray, np.ndarray] | None = None  # the server's log-probs when last new, and ours
        self._template_options = args.chat_template_kwargs
        self._adapter: str | None = None
        self._base = run_on_main(self._connect) if not next(policy.model.parameters()).is_meta else ""

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        self._policy.sharded.reshard()
        trained = (to_local(each) for each in self._policy.model.parameters() if each.requires_grad)
        version = self._state.global_step, weights_fingerprint(trained)
        if any(world_group().all_reduce_max(version != self._version)):
            with self._policy.sharded.gathered({}):
                run_on_main(self._push)
            self._check(sampling)
            self._version = version
        return run_on_main(lambda: self._draw_all(requests, sampling))

    def _connect(self) -> str:
        """The name of the served model, before anything is pushed over it."""
        self._server.wait_until_up()
        try:
            name = next(each["id"] for each in self._server.ask("/v1/models")["data"] if not each.get("parent"))
            ids = self._server.ask("/tokenize", {"prompt": _PROBE_TEXT, "add_special_tokens": False})["tokens"]
        except (TypeError, KeyError, StopIteration):
            raise self._server.error("does not answer as `vllm serve` does.") from None
        if ids != self._policy.tokenizer.encode(_PROBE_TEXT, add_special_tokens=False):
            raise self._server.error(f"serves another model: {name} has another tokenizer.")
        return str(name)

    def _push(self) -> None:
        if not isinstance(self._policy.model, PeftModel):
            if self._version is None and self._policy.exporter.is_tied:
                self._check_head_reloads()
            self._reload()
            return
        # Under a new name, so that nothing that the server has cached for the last one applies.
        old, self._adapter = self._adapter, f"burnish-{token_hex(6)}"
        self._write()
        self._server.ask("/v1/load_lora_adapter", {"lora_name": self._adapter, "lora_path": str(self._folder)})
        if old is not None:
            self._server.ask("/v1/unload_lora_adapter", {"lora_name": old})

    def _write(self, blank_head: bool = False) -> None:
        with report_write_errors(str(self._folder)):
            shutil.rmtree(self._folder, ignore_errors=True)
            self._policy.exporter.export_for_serving(self._folder, blank_head)

    def _reload(self, blank_head: bool = False) -> None:
        self._write(blank_head)
        self._server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}})
        self._server.ask("/reset_prefix_cache", {})

    def _check_head_reloads(self) -> None:
        """A server that started on tied embeddings keeps its old head. With a blank head, all tokens are as likely."""
        self._reload(blank_head=True)
        if np.ptp(self._probe(SamplingParams()).logprobs) > 1e-2:
            self._reload()
            raise self._server.error(
                "keeps its old output head when weights are pushed, as vLLM does for tied embeddings. "
                f"Serve the untied copy in {self._folder} instead."
            )

    def _probe(self, sampling: SamplingParams) -> Completion:
        return self._draw(SamplingRequest(self._probe_ids(), [0], _PROBE_TOKENS), sampling)[0]

    def _probe_ids(self) -> np.ndarray:
        return np.array(self._policy.tokenizer.encode(_PROBE_TEXT), np.int32)

    def _check(self, sampling: SamplingParams) -> None:
        """The server's log-probs of its own sample must be ours, and must move when ours do."""
        prompt = self._probe_ids()
        sample = run_on_main(lambda: self._probe(replace(SamplingParams(), **sampling.head_options)))
        ((_, batch),) = self._model.make_micro_batches(
            [[TokenSequence.from_ids(np.append(prompt, sample.ids), len(prompt))]]
        )
        with torch.no_grad(), eval_mode(self._policy.model):
            own = self._model.score(batch, **sampling.head_options).logprobs.cpu().numpy()
        if not (gap := np.abs(own - sample.logprobs).mean()) <= _TOLERATED_GAP:
            raise self._server.error(
                f"gives log-probs that are {gap:.2f} from the trainer's after a push. It must serve the same model, "
                f"run with --logprobs-mode processed_logprobs, and be able to read {self._folder}."
            )
        if self._probed is None or not np.array_equal(self._probed[0], sample.logprobs):
            self._probed = sample.logprobs, own
        elif np.abs(own - self._probed[1]).mean() > _VISIBLE_CHANGE:
            raise self._server.error("has stale weights: its log-probs stay the same while the trainer's change.")

    def _draw_all(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        pool = ThreadPoolExecutor(_MOST_REQUESTS)
        try:
            return list(pool.map(lambda request: self._draw(request, sampling), requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _draw(self, request: SamplingRequest, sampling: SamplingParams) -> list[Completion]:
        body = {name: getattr(sampling, name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
        body |= {
            "model": self._adapter or self._base,
            "prompt": request.prompt.tolist(),
            "n": len(request.seeds),
            "seed": request.seeds[0] >> 1,  # the server counts up from it
            "max_tokens": request.max_tokens,
            "top_k": sampling.top_k or -1,
            "logit_bias": dict.fromkeys(sampling.suppressed, -100),
            "stop_token_ids": sampling.eos_token_ids,
            "ignore_eos": True,  # its own end token, which may not be one of ours
            "logprobs": 0,
            "return_token_ids": True,
        }
        if request.images:
            del body["prompt"]
            answer = self._server.ask("/v1/chat/completions", body | self._as_chat(request))
            if not isinstance(answer, dict) or answer.get("prompt_token_ids") != request.prompt.tolist():
                raise self._server.error(
                    "makes other tokens of a prompt with images. It needs the same template and processor."
                )
        else:
            answer = self._server.ask("/v1/completions", body)
        try:
            samples = [_sample(each, sampling) for each in sorted(answer["choices"], key=lambda each: each["index"])]
        except (TypeError, KeyError, ValueError, IndexError):
            samples = []
        if len(samples) != len(request.seeds):
            raise self._server.error("did not answer with the token ids and log-probs of each sample.")
        if any(np.isin(each.ids, sampling.suppressed).any() for each in samples):
            raise self._server.error("sampled a suppressed token.")
        return samples

    def _as_chat(self, request: SamplingRequest) -> dict[str, Any]:
        if request.source is None or isinstance(chat := request.source.text, str):
            raise InputError("A vLLM server takes images only inside a chat, but a row has them in plain text.")
        urls = (_data_url(each.image) for each in request.images)

        def part(given: dict[str, Any]) -> dict[str, Any]:
            return {"type": "image_url", "image_url": {"url": next(urls, "")}} if given["type"] == "image" else given

        messages = [
            each if isinstance(each["content"], str) else each | {"content": list(map(part, each["content"]))}
            for each in chat
        ]
        (tools, own), is_begun = template_arguments(request.source.row), chat[-1]["role"] == "assistant"
        found: dict[str, Any] = {"messages": messages, "logprobs": True, "top_logprobs": 0}
        found |= {"continue_final_message": is_begun, "add_generation_prompt": not is_begun}
        found |= {"chat_template_kwargs": (self._template_options or {}) | own}
        return found | ({"tools": tools, "tool_choice": "none"} if tools else {})


def _data_url(picture: LazyImage) -> str:
    picture.open().save(file := BytesIO(), "PNG")
    return "data:image/png;base64," + b64encode(file.getvalue()).decode()


def _sample(choice: dict[str, Any], sampling: SamplingParams) -> Completion:
    given = choice["logprobs"]
    values = given["token_logprobs"] if "token_logprobs" in given else [each["logprob"] for each in given["content"]]
    ids, logprobs = np.array(choice["token_ids"], np.int32), np.array(values, np.float32)
    if ids.shape != logprobs.shape or np.isnan(logprobs).any():
        raise ValueError
    return Completion(ids, logprobs, np.full_like(logprobs, np.nan), ids[-1] not in sampling.eos_token_ids)
