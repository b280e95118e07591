"""Sampling from a vLLM server, which is given the trainer's weights after each update."""

import shutil
from base64 import b64encode
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from secrets import token_hex

import numpy as np
from peft import PeftModel
from transformers import TrainerState

from burnish.config.online import SamplingConfig
from burnish.data.conversation import template_arguments
from burnish.data.images import LazyImage
from burnish.data.sequence import TokenSequence
from burnish.distributed import RankGroup, run_on_main, to_local, world_group
from burnish.models import CausalLM, Policy
from burnish.models.adapters import has_tied_head
from burnish.rollout.requests import Completion, SamplingParams, SamplingRequest, Turns
from burnish.rollout.turns import ServerTurns
from burnish.rollout.vllm_client import VLLMClient
from burnish.utils import InputError, is_main_process
from burnish.utils.fingerprint import weights_fingerprint
from burnish.utils.io import report_write_errors
from burnish.utils.seeds import derive_seed

_MAX_CONCURRENT_REQUESTS = 64
_MAX_CONCURRENT_TURNS = 256  # A turn asks for one sample, and not for a group.
_PROBE_TEXT = "A quick check: 12 plus 30 is 42, naturally."
_PROBE_TOKENS = 16
_MAX_LOGPROB_GAP = 0.15  # The mean over tokens. Rounding to bf16 alone gives a few hundredths.
_MIN_VISIBLE_CHANGE = 0.02  # A change this large in the trainer's log-probabilities must show in the server's.


class VLLMSampler:
    """Samples from a vLLM server. All ranks call it together, and only the main process talks to the server."""

    ranks = RankGroup()

    def __init__(self, policy: Policy, model: CausalLM, args: SamplingConfig, state: TrainerState) -> None:
        self._policy, self._model, self._args, self._state = policy, model, args, state
        self._client = VLLMClient(args.server_url or "", args.vllm_server_timeout)
        self._weights_dir = Path(args.output_dir, "vllm").resolve()
        self._pushed_version: tuple[int, str] | None = None
        # The server's log-probabilities of the probe when they last changed, and the trainer's at that time.
        self._last_probe: tuple[np.ndarray, np.ndarray] | None = None
        self._probe_ids = np.array(policy.tokenizer.encode(_PROBE_TEXT), np.int32)
        self._adapter_name: str | None = None
        self._base_name = "" if next(policy.model.parameters()).is_meta else run_on_main(self._connect)

    def sample(self, requests: Sequence[SamplingRequest], sampling: SamplingParams) -> list[list[Completion]]:
        """Push the weights if they have changed, and return each request's completions."""
        self.push_weights(sampling)
        with self._threads(_MAX_CONCURRENT_REQUESTS) as pool:
            return run_on_main(lambda: list(pool.map(lambda request: self._complete(request, sampling), requests)))

    def push_weights(self, sampling: SamplingParams, step: int | None = None) -> None:
        """Give the server the model's present weights, unless it has them, and check its log-probabilities.

        `step` is the one after which the model had its present weights, if that is not the last.
        """
        self._policy.sharded.reshard()
        trainable = (to_local(weight) for weight in self._policy.model.parameters() if weight.requires_grad)
        version = self._state.global_step if step is None else step, weights_fingerprint(trainable)
        if any(world_group().all_reduce_max(version != self._pushed_version)):
            self._policy.sharded.run_on_main({}, self._push_weights)
            self._check_logprobs(SamplingParams(**sampling.head_options))
            self._pushed_version = version

    def share(self, count: int) -> slice:
        """Return all the prompts for the main process, and none for the others."""
        return slice(count if is_main_process() else 0)

    @contextmanager
    def turns(self, first: Sequence[SamplingRequest], sampling: SamplingParams, go_on: bool) -> Iterator[Turns]:
        """Yield a sampler that sends every turn as a request of its own."""
        with self._threads(_MAX_CONCURRENT_TURNS) as pool:
            yield ServerTurns(pool, lambda request: self._complete(request, sampling))

    @contextmanager
    def _threads(self, count: int) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(count)
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._client.cancel_requests()

    def _connect(self) -> str:
        """Check that the server has our tokenizer, before any weights are pushed, and return its model's name."""
        self._client.wait_until_up()
        try:
            name = next(model["id"] for model in self._client.request("/v1/models")["data"] if not model.get("parent"))
            ids = self._client.request("/tokenize", {"prompt": _PROBE_TEXT, "add_special_tokens": False})["tokens"]
        except (TypeError, KeyError, StopIteration):
            raise self._client.error("does not answer as `vllm serve` does.") from None
        if ids != self._policy.tokenizer.encode(_PROBE_TEXT, add_special_tokens=False):
            raise self._client.error(f"serves another model: {name} has another tokenizer.")
        return str(name)

    def _push_weights(self) -> None:
        if isinstance(self._policy.model, PeftModel):
            # The adapter gets a new name, so that nothing that the server cached for the previous one applies.
            previous, self._adapter_name = self._adapter_name, f"burnish-{token_hex(6)}"
            self._client.request("/v1/load_lora_adapter", {"lora_name": self._adapter_name, "lora_path": self._save()})
            if previous is not None:
                self._client.request("/v1/unload_lora_adapter", {"lora_name": previous})
            return
        keeps_old_head = False
        if self._pushed_version is None and has_tied_head(self._policy.model):
            self._reload_weights(blank_head=True)  # If the head is reloaded, all tokens become equally likely.
            keeps_old_head = float(np.ptp(self._probe(SamplingParams()).logprobs)) > 1e-2
        self._reload_weights()
        if keeps_old_head:
            problem = "keeps its old output head when weights are pushed, as vLLM does for tied embeddings"
            raise self._client.error(f"{problem}. Serve the untied copy in {self._weights_dir} instead.")

    def _save(self, blank_head: bool = False) -> str:
        with report_write_errors(str(self._weights_dir)):
            shutil.rmtree(self._weights_dir, ignore_errors=True)
            self._policy.exporter.export_for_serving(self._weights_dir, blank_head)
        return str(self._weights_dir)

    def _reload_weights(self, blank_head: bool = False) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": self._save(blank_head)}}
        self._client.request("/collective_rpc", call)
        self._client.request("/reset_prefix_cache", {})

    def _probe(self, params: SamplingParams) -> Completion:
        return self._complete(SamplingRequest(self._probe_ids, [0], _PROBE_TOKENS), params)[0]

    def _check_logprobs(self, params: SamplingParams) -> None:
        """Check that the server's log-probabilities of a probe match the trainer's, and change when those do."""
        probe = run_on_main(lambda: self._probe(params))
        sequence = TokenSequence.from_ids(np.append(self._probe_ids, probe.ids), len(self._probe_ids))
        expected = self._model.logprobs(sequence, **params.head_options)
        if not (gap := np.abs(expected - probe.logprobs).mean()) <= _MAX_LOGPROB_GAP:  # NaN fails too.
            raise self._client.error(
                f"gives log-probs that are {gap:.2f} from the trainer's after a push. It must serve the same model, "
                f"run with --logprobs-mode processed_logprobs, and be able to read {self._weights_dir}."
            )
        if self._last_probe is None or not np.array_equal(self._last_probe[0], probe.logprobs):
            self._last_probe = probe.logprobs, expected
        elif np.abs(expected - self._last_probe[1]).mean() > _MIN_VISIBLE_CHANGE:
            raise self._client.error("has stale weights: its log-probs stay the same while the trainer's change.")

    def _complete(self, request: SamplingRequest, params: SamplingParams) -> list[Completion]:
        seed = derive_seed(request.seeds[0], "turn", request.drawn) if request.drawn else request.seeds[0]
        body = {name: getattr(params, name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")} | {
            "model": self._adapter_name or self._base_name,
            "n": len(request.seeds),
            "seed": seed >> 1,  # The server counts up from it, which must not overflow.
            "max_tokens": request.max_tokens,
            "top_k": params.top_k or -1,
            "logit_bias": dict.fromkeys(params.suppressed, -100),
            "stop_token_ids": params.eos_token_ids,
            "ignore_eos": True,  # The server's EOS token may not be one of ours.
            "return_token_ids": True,
        }
        if params.stop:
            body |= {"stop": params.stop.strings, "skip_special_tokens": False}
        if params.top_logprobs:
            body["return_tokens_as_token_ids"] = True
        if request.images:
            fields = self._chat_fields(request) | {"top_logprobs": params.top_logprobs}
            reply = self._client.request("/v1/chat/completions", body | fields)
            if not isinstance(reply, dict) or reply.get("prompt_token_ids") != request.prompt.tolist():
                problem = "makes other tokens of a prompt with images"
                raise self._client.error(f"{problem}. It needs the same template and processor.")
        else:
            fields = {"prompt": request.prompt.tolist(), "logprobs": params.top_logprobs}
            reply = self._client.request("/v1/completions", body | fields)
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            completions = [_parse_choice(choice, params) for choice in choices]
        except (TypeError, KeyError, ValueError, IndexError):
            completions = []
        if len(completions) != len(request.seeds):
            raise self._client.error("did not answer with the token ids and log-probs of each sample.")
        if any(np.isin(completion.ids, params.suppressed).any() for completion in completions):
            raise self._client.error("sampled a suppressed token.")
        return completions

    def _chat_fields(self, request: SamplingRequest) -> dict[str, object]:
        if request.source is None or isinstance(request.source.text, str):
            raise InputError("A vLLM server takes images only inside a chat, but a row has them in plain text.")
        if request.drawn:
            raise InputError("A vLLM server takes images only inside a chat, so an episode with them cannot use tools.")
        urls = (_data_url(span.image) for span in request.images)
        messages = [dict(message) for message in request.source.text]
        for message in messages:
            if not isinstance(message["content"], str):
                message["content"] = [
                    {"type": "image_url", "image_url": {"url": next(urls, "")}} if part["type"] == "image" else part
                    for part in message["content"]
                ]
        tools, template_kwargs = template_arguments(request.source.row)
        is_prefilled = messages[-1]["role"] == "assistant"
        fields: dict[str, object] = {"messages": messages, "logprobs": True}
        fields |= {"continue_final_message": is_prefilled, "add_generation_prompt": not is_prefilled}
        fields["chat_template_kwargs"] = (self._args.chat_template_kwargs or {}) | template_kwargs
        return fields | ({"tools": tools, "tool_choice": "none"} if tools else {})


def _data_url(image: LazyImage) -> str:
    file = BytesIO()
    image.open().save(file, "PNG")
    return "data:image/png;base64," + b64encode(file.getvalue()).decode()


def _parse_choice(choice: dict, params: SamplingParams) -> Completion:
    info = choice["logprobs"]
    values = info["token_logprobs"] if "token_logprobs" in info else [token["logprob"] for token in info["content"]]
    ids, logprobs = np.array(choice["token_ids"], np.int32), np.array(values, np.float32)
    if ids.shape != logprobs.shape or np.isnan(logprobs).any():
        raise ValueError
    completion = Completion(ids, logprobs, np.full_like(logprobs, np.nan), not params.is_finished(ids.tolist()))
    return _with_top_logprobs(completion, info, params.top_logprobs) if params.top_logprobs else completion


def _with_top_logprobs(completion: Completion, info: dict, count: int) -> Completion:
    """The server names a token "token_id:7". It adds the sampled one if that is not among the likeliest."""
    tops = info.get("top_logprobs") or [
        {entry["token"]: entry["logprob"] for entry in token["top_logprobs"]} for token in info["content"]
    ]
    shape = len(completion.ids), count
    ids, logprobs = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    for position, top in zip(range(len(ids)), tops, strict=True):
        for place, name in enumerate(sorted(top, key=top.get, reverse=True)[:count]):
            ids[position, place], logprobs[position, place] = int(name.removeprefix("token_id:")), top[name]
    return replace(completion, top_ids=ids, top_logprobs=logprobs)
