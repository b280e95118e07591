"""Sampling from a server: its faults on a stand-in, and the rest on a real `vllm serve` (`-m vllm`)."""

import os
import socket
import subprocess
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from statistics import mean

import psutil
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

import burnish
from burnish.data.sequence import TokenSequence
from burnish.models import policy, policy_setup
from burnish.models.batch import TokenBatch
from burnish.rollout import vllm, vllm_client
from burnish.trainers.importance_sampling import importance_weights

import agents
import plain
import seeing
import steps
import tiny
from stand_in import FaultyVLLM, Loopback


def low_ids(completion_ids, **columns):
    return [mean(token < 140 for token in ids) for ids in completion_ids]


def trainer_on(url, folder, name="GRPO", model=None, peft_config=None, **changes):
    settings = {"use_vllm": True, "vllm_server_base_url": url, "max_completion_length": 4, "max_steps": 3}
    settings |= {"batch_size": 4, "temperature": 0.5, "learning_rate": 3e-3}
    settings |= {"num_generations": 4} if name in ("GRPO", "RLOO") else {}
    extra = {"teacher_model": tiny.model(seed=1)} if name == "Distillation" else {"reward_funcs": low_ids}
    rows = tiny.prompt_rows()
    return steps.make(name, model or tiny.model(), folder, rows, settings | changes, peft_config=peft_config, **extra)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(vllm_client, "_SECONDS_BETWEEN_ATTEMPTS", 0.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("not vllm", "does not answer as `vllm serve` does"),
        ("another tokenizer", "serves another model"),
        ("no dev mode", "VLLM_SERVER_DEV_MODE=1"),
        ("failing", "failed 3 times at /v1/completions: 500"),
        ("hung", r"/health has failed for 0\.2 s: 503"),
        ("tied", "keeps its old output head"),
        ("raw log-probs", "processed_logprobs"),
        ("stale", "from the trainer's after a push"),
    ],
)
def test_a_faulty_server_gets_a_clear_error(fault, message, no_pauses, tmp_path):
    with FaultyVLLM(fault) as faulty, pytest.raises(burnish.BurnishError, match=message):
        trainer_on(faulty.url, tmp_path, vllm_server_timeout=0.2 if fault == "hung" else 60).train()
    assert ("/collective_rpc" in faulty.asked) == (fault not in ("not vllm", "another tokenizer"))


def test_a_generation_may_outlast_the_timeout_while_the_server_is_healthy():
    with FaultyVLLM("slow") as server:
        body = {"n": 1, "seed": 0, "prompt": [9], "max_tokens": 0}
        assert vllm.VLLMClient(server.url, 0.3).request("/v1/completions", body)["choices"]
    assert server.asked.count("/v1/completions") == 1 and "/health" in server.asked


def test_the_server_gets_the_stop_strings(tmp_path):
    with FaultyVLLM() as server:
        trainer = trainer_on(
            server.url, tmp_path, max_steps=1, stop_strings=list(map(chr, range(33, 127))), eos_token_id=[2]
        )
        trainer.train()
    assert (
        tiny.logged(trainer, "completions/mean_length")[0] < 4
        and tiny.logged(trainer, "completions/clipped_ratio")[0] < 1
    )


def test_a_cancelled_request_does_not_keep_its_thread_waiting():
    arrived, released = threading.Event(), threading.Event()
    with Loopback() as server, ThreadPoolExecutor(1) as pool:
        server.answer = lambda *request: (arrived.set(), released.wait(20), (200, {}))[-1]
        client = vllm.VLLMClient(server.url, 60)
        waiting = pool.submit(client.request, "/v1/completions", {})
        assert arrived.wait(20)
        client.cancel_requests()
        assert isinstance(waiting.exception(), CancelledError)
        released.set()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(use_dora=True), "use_dora"),
        (LoraConfig(modules_to_save=["lm_head"]), "modules_to_save"),
        (LoraConfig(trainable_token_indices=[5]), "trainable_token_indices"),
        (LoraConfig(bias="all"), "bias='all'"),
        (IA3Config(), "only LoRA"),
        (LoraConfig(), "new tokens"),
        (None, "use_dora"),
    ],
)
def test_an_unservable_adapter_is_refused_before_weights_load(config, message, llama, tmp_path, monkeypatch):
    source = llama
    if config is None:
        get_peft_model(tiny.model(), LoraConfig(use_dora=True)).save_pretrained(source := tmp_path / "adapter")
    if message == "new tokens":
        monkeypatch.setattr(policy_setup, "configure_tokenizer", lambda tokenizer, args: ["<new>"])
    monkeypatch.setattr(policy, "load_for_mesh", None)
    with FaultyVLLM() as server, pytest.raises(burnish.BurnishError, match=f"vLLM .*{message}"):
        trainer_on(server.url, tmp_path / "run", model=source, peft_config=config)


def test_a_rank_that_the_server_refuses_gets_advice_and_no_retry(tmp_path):
    with FaultyVLLM("low rank") as server, pytest.raises(burnish.BurnishError, match="with a --max-lora-rank of"):
        trainer_on(server.url, tmp_path, peft_config=LoraConfig(r=32)).train()
    assert server.asked.count("/v1/load_lora_adapter") == 1


def test_the_api_key_goes_to_the_server_and_not_to_a_proxy_or_across_a_redirect(monkeypatch):
    with Loopback() as redirecting, FaultyVLLM() as elsewhere:
        redirecting.answer = lambda method, path, body: (307, elsewhere.url + path)
        monkeypatch.setenv("VLLM_API_KEY", "secret")
        for name, value in {"http_proxy": elsewhere.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(burnish.BurnishError, match="refused /v1/models: 307"):
            vllm.VLLMClient(redirecting.url, 60).request("/v1/models")
    assert redirecting.authorization == "Bearer secret" and not elsewhere.asked


def test_colocate_uses_the_built_in_sampler_and_says_so(tmp_path, capsys):
    assert trainer_on(None, tmp_path, vllm_mode="colocate").train().global_step == 3
    assert "built-in sampler" in capsys.readouterr().err


def test_stale_weights_show_long_before_the_gap_is_large(tmp_path):
    with FaultyVLLM("stale") as faulty, pytest.raises(burnish.BurnishError, match="has stale weights"):
        trainer_on(faulty.url, tmp_path, learning_rate=1e-4, max_steps=20).train()


def test_a_server_that_is_down_is_not_waited_for_without_end(no_pauses, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(burnish.BurnishError, match=r"did not come up within 0\.2 s: Connection refused"):
            trainer_on(f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path, vllm_server_timeout=0.2)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "OnlineDPO", "Distillation"])
def test_a_passing_fault_is_retried(name, no_pauses, tmp_path):
    with FaultyVLLM("flaky") as faulty:
        trainer = trainer_on(faulty.url, tmp_path, name, max_steps=2, batch_size=4 if name in ("GRPO", "RLOO") else 1)
        trainer.train()
    ratios = tiny.logged(trainer, "sampling/importance_sampling_ratio/mean")
    assert ratios and ratios == pytest.approx([1] * len(ratios), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("cap", [3.0, 0.5])
def test_vespo_leaves_out_the_tokens_that_the_servers_ratio_masks(cap, tmp_path):
    settings = {"loss_type": "vespo", "vllm_importance_sampling_mode": "token_mask", "off_policy_mask_threshold": 0.5}
    with FaultyVLLM() as server:
        trainer = trainer_on(server.url, tmp_path, max_steps=1, vllm_importance_sampling_cap=cap, **settings)
        trainer.train()
    assert (tiny.logged(trainer, "grad_norm")[0] > 0) == (cap > 1)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [2, 3, 0.5]),
        ("token_mask", [2, 0, 0.5]),
        ("sequence_truncate", [3, 3, 0.5]),
        ("sequence_mask", [0, 0, 0.5]),
    ],
)
def test_importance_weights(mode, expected):
    batch = TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in ([1, 2, 3], [4, 5])], torch.device("cpu"))
    batch.extras["sampling_per_token_logps"] = -torch.tensor([2, 4, 0.5]).log()
    weights, _ = importance_weights(batch, torch.zeros(3), burnish.GRPOConfig(vllm_importance_sampling_mode=mode), True)
    assert weights.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("method", "factor"), [("grpo", 0.5), ("rloo", 0.5), ("online_dpo", 0.25), ("distillation", 0.5)]
)
def test_the_weights_scale_the_gradient(method, factor, tmp_path):
    """The fixed samples claim a probability of 1, so each ratio is clipped from below."""
    clip = {"vllm_importance_sampling_mode": "sequence_truncate", "vllm_importance_sampling_clip_min": 0.5}
    with FaultyVLLM() as healthy:
        switch = clip | {"use_vllm": True, "vllm_server_base_url": healthy.url}
        trainer, copy, loss = steps.METHODS[method](steps.build(method), tmp_path, switch)
    plain.assert_same_step(trainer, copy, factor * loss)


_SERVED = {"hidden_size": 128, "tie_word_embeddings": False, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def real_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [os.environ["BURNISH_VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", tiny.save(folder, **_SERVED), "--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    command += ["--max-model-len", "256", "--logprobs-mode", "processed_logprobs", "--enable-lora"]
    with (folder / "log").open("wb") as log:
        process = psutil.Popen(command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT)
    yield f"http://127.0.0.1:{port}"
    for member in (*process.children(recursive=True), process):
        member.kill()


@pytest.mark.vllm
@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])  # in this order: a full push changes the base
def test_grpo_raises_a_reward_through_a_real_server(adapter, real_server, tmp_path):
    config = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear") if adapter else None
    settings = {"max_steps": 30, "batch_size": 32, "num_generations": 8, "temperature": 0.9, "suppress_tokens": [7, 8]}
    trainer = trainer_on(
        real_server,
        tmp_path,
        "GRPO",
        tiny.model(**_SERVED),
        config,
        learning_rate=3e-3,
        **settings,
    )
    trainer.train()
    rewards, gaps = tiny.logged(trainer, "reward"), tiny.logged(trainer, "sampling/sampling_logp_difference/mean")
    print(f"reward {mean(rewards[:3]):.2f} to {mean(rewards[-3:]):.2f}; largest gap {max(gaps):.3f}")
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.2 and max(gaps) < 0.05


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["RLOO", "OnlineDPO", "Distillation"])
def test_the_other_methods_sample_from_a_real_server(name, real_server, tmp_path):
    trainer = trainer_on(real_server, tmp_path, name, tiny.model(**_SERVED))
    trainer.train()
    assert max(tiny.logged(trainer, "sampling/sampling_logp_difference/mean")) < 0.05


@pytest.mark.vllm
def test_episodes_are_sampled_ahead_by_a_real_server(real_server, tmp_path):
    settings = {"vllm_server_base_url": real_server, "max_staleness": 1, "max_steps": 12, "batch_size": 16}
    settings |= {"learning_rate": 1e-3, "max_completion_length": 120, "suppress_tokens": None, "temperature": 1.0}
    words, model = [agents.call("add", a=a, b=1) for a in range(10)], tiny.model(**_SERVED)
    arguments = {"reward_funcs": lambda completions, **columns: list(map(len, completions))}
    trainer = agents.make(tmp_path, "AsyncGRPO", words=words, model=model, arguments=arguments, **settings)
    trainer.train()
    calls, masses = tiny.logged(trainer, "tools/call_frequency"), tiny.logged(trainer, "sampling/sampler_mass")
    print(f"calls an episode {mean(calls[:3]):.2f} to {mean(calls[-3:]):.2f}; the likeliest hold {masses[0]:.2f}")
    assert tiny.logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 0.05 and 0.05 < masses[0] < 1
    assert mean(calls[-3:]) > mean(calls[:3]) > 0


def test_a_prompt_with_images_goes_to_the_server_as_a_chat(tmp_path, monkeypatch):
    def chat(body):
        bodies.append(body)
        choices = [
            {"index": n, "token_ids": [9], "logprobs": {"content": [{"logprob": -5.0}]}} for n in range(body["n"])
        ]
        return {
            "prompt_token_ids": trainer.train_examples[0].ids.tolist()[: None if len(bodies) == 1 else -1],
            "choices": choices,
        }

    monkeypatch.setattr(vllm.VLLMSampler, "_check_logprobs", lambda *arguments: None)
    bodies, rows = [], [{"prompt": tiny.chat("what?"), "image": seeing.picture(0)}]
    with (
        FaultyVLLM() as faulty,
        pytest.raises(burnish.BurnishError, match="makes other tokens of a prompt with images"),
    ):
        faulty.chat, faulty._reload = chat, lambda folder: None
        settings = {"use_vllm": True, "vllm_server_base_url": faulty.url, "max_steps": 2}
        trainer = seeing.trainer(
            "GRPO", "idefics3", seeing.model("idefics3"), tmp_path, rows, settings, reward_funcs=low_ids
        )
        trainer.train()
    assert trainer.state.global_step == 1 and bodies[0]["logit_bias"] == {str(seeing.IMAGE): -100}
    assert bodies[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
