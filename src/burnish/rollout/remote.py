"""Sampling from a stock `vllm serve`, which is kept on the weights of the model in training."""

import shutil
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
import torch
from peft import PeftModel

from burnish.config.online import SamplingConfig
from burnish.core.errors import InputError
from burnish.core.fingerprint import weights_fingerprint
from burnish.core.pictures import Picture
from burnish.core.storage import writing
from burnish.core.tokens import TokenSequence
from burnish.data.templates import template_arguments
from burnish.lm.check import without_dropout
from burnish.lm.model import LanguageModel
from burnish.lm.policy import Policy
from burnish.parallel.parts import local
from burnish.parallel.world import everyone, on_first
from burnish.rollout.sampling import Request, Sample, Sampling
from burnish.rollout.server import Server

_MOST_REQUESTS = 64  # in flight
_PROBE_TEXT, _PROBE_TOKENS = "A quick check: 12 plus 30 is 42, naturally.", 16
_TOLERATED_GAP = 0.15  # in the mean log-prob of a token; bf16 alone gives a few hundredths
_VISIBLE_CHANGE = 0.02


class RemoteSampler:
    """All ranks call it together, and the first does the talking."""

    def __init__(self, policy: Policy, model: LanguageModel, args: SamplingConfig, state: Any) -> None:
        self._policy, self._model, self._state = policy, model, state
        self._server = Server(args.server_url or "", args.vllm_server_timeout)
        self._folder = Path(args.output_dir, "vllm").resolve()
        self._version: tuple[int, str] | None = None
        self._probed: tuple[np.ndarray, np.ndarray] | None = None  # the server's log-probs when last new, and ours
        self._template_options = args.chat_template_kwargs
        self._adapter: str | None = None
        self._base = on_first(self._connect) if not next(policy.model.parameters()).is_meta else ""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        self._policy.spread.reshard()
        trained = (local(each) for each in self._policy.model.parameters() if each.requires_grad)
        version = self._state.global_step, weights_fingerprint(trained)
        if any(everyone().highest(version != self._version)):
            with self._policy.spread.gathered({}):
                on_first(self._push)
            self._check(sampling)
            self._version = version
        return on_first(lambda: self._draw_all(requests, sampling))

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
        with writing(str(self._folder)):
            shutil.rmtree(self._folder, ignore_errors=True)
            self._policy.exporter.export_for_serving(self._folder, blank_head)

    def _reload(self, blank_head: bool = False) -> None:
        self._write(blank_head)
        self._server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}})
        self._server.ask("/reset_prefix_cache", {})

    def _check_head_reloads(self) -> None:
        """A server that started on tied embeddings keeps its old head. With a blank head, all tokens are as likely."""
        self._reload(blank_head=True)
        if np.ptp(self._probe(Sampling()).logprobs) > 1e-2:
            self._reload()
            raise self._server.error(
                "keeps its old output head when weights are pushed, as vLLM does for tied embeddings. "
                f"Serve the untied copy in {self._folder} instead."
            )

    def _probe(self, sampling: Sampling) -> Sample:
        return self._draw(Request(self._probe_ids(), [0], _PROBE_TOKENS), sampling)[0]

    def _probe_ids(self) -> np.ndarray:
        return np.array(self._policy.tokenizer.encode(_PROBE_TEXT), np.int32)

    def _check(self, sampling: Sampling) -> None:
        """The server's log-probs of its own sample must be ours, and must move when ours do."""
        prompt = self._probe_ids()
        sample = on_first(lambda: self._probe(replace(Sampling(), **sampling.head_options)))
        ((_, batch),) = self._model.cut([[TokenSequence.trained_from(np.append(prompt, sample.ids), len(prompt))]])
        with torch.no_grad(), without_dropout(self._policy.model):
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

    def _draw_all(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        pool = ThreadPoolExecutor(_MOST_REQUESTS)
        try:
            return list(pool.map(lambda request: self._draw(request, sampling), requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _draw(self, request: Request, sampling: Sampling) -> list[Sample]:
        body = {name: getattr(sampling, name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
        body |= {
            "model": self._adapter or self._base,
            "prompt": request.prompt.tolist(),
            "n": len(request.seeds),
            "seed": request.seeds[0] >> 1,  # the server counts up from it
            "max_tokens": request.max_tokens,
            "top_k": sampling.top_k or -1,
            "logit_bias": dict.fromkeys(sampling.suppressed, -100),
            "stop_token_ids": sampling.end_ids,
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

    def _as_chat(self, request: Request) -> dict[str, Any]:
        if request.source is None or isinstance(chat := request.source.text, str):
            raise InputError("A vLLM server takes images only inside a chat, but a row has them in plain text.")
        urls = (_data_url(each.picture) for each in request.images)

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


def _data_url(picture: Picture) -> str:
    picture.open().save(file := BytesIO(), "PNG")
    return "data:image/png;base64," + b64encode(file.getvalue()).decode()


def _sample(choice: dict[str, Any], sampling: Sampling) -> Sample:
    given = choice["logprobs"]
    values = given["token_logprobs"] if "token_logprobs" in given else [each["logprob"] for each in given["content"]]
    ids, logprobs = np.array(choice["token_ids"], np.int32), np.array(values, np.float32)
    if ids.shape != logprobs.shape or np.isnan(logprobs).any():
        raise ValueError
    return Sample(ids, logprobs, np.full_like(logprobs, np.nan), ids[-1] not in sampling.end_ids)
