"""`Ablate`, `Steer` and `Watch` in training, in sampling and afterwards."""

import json
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_async import assert_same, trained
from test_async import make as make_async
from test_equivalence import SWITCHES

import burnish
from burnish import SAE, Ablate, BurnishError, Steer, Watch
from burnish.cli import main
from burnish.sae.files import SAEFormat, write_sae

import finished
import intervened
import plain
import plain_losses
import steps
import tiny
from intervened import LAST, U, V

MORE = {
    "compiled": {"torch_compile_backend": "aot_eager", "activation_checkpointing": True},
    "no fast paths": {"disabled_fast_paths": ["packing", "kernels", "fused_layers"]},
    "padded and checkpointed": SWITCHES["padded"] | {"activation_checkpointing": True},
}


def random_sae(activation="relu", **metadata):
    torch.manual_seed(0)
    shapes = {"W_enc": (32, 12), "b_enc": (12,), "W_dec": (12, 32), "b_dec": (32,)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    return SAE(
        SAEFormat(activation, 6 if activation == "topk" else None, metadata={"hook_name": LAST} | metadata), tensors
    )


def has_no_hooks(model):
    return not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(("method", "switch", "adapter"), tiny.covering(steps.METHODS, SWITCHES | MORE, [False, True]))
def test_a_step_has_the_gradient_of_plain_hooks(method, switch, adapter, tmp_path):
    trainer = intervened.one_step(method, adapter, (SWITCHES | MORE)[switch], tmp_path)
    assert has_no_hooks(trainer.model)


def test_half_precision_is_close(tmp_path):
    intervened.one_step("sft", False, {"bf16": True}, tmp_path, tolerance=0.06)


@pytest.mark.parametrize("precomputes", [False, True])
def test_a_reference_of_its_own_gets_them_too(precomputes, tmp_path):
    model, reference, rows = tiny.model(), tiny.model(seed=1), tiny.preference_rows()
    copies = [intervened.with_plain_hooks(plain.copy_of(each)) for each in (model, reference)]
    settings = {"precompute_ref_log_probs": precomputes, "interventions": intervened.interventions()}
    trainer = steps.make("DPO", model, tmp_path, rows, settings, ref_model=reference)
    plain.assert_same_step(trainer, copies[0], plain_losses.dpo(copies[0], copies[1].requires_grad_(False), rows))
    assert has_no_hooks(reference)


@pytest.mark.parametrize(("adapter", "switch"), tiny.covering([False, True], [{}, MORE["no fast paths"]]), ids=str)
def test_the_sampler_has_them(adapter, switch, tmp_path):
    def record(prompts, completion_ids, **columns):
        samples.extend(zip(prompts, completion_ids, strict=True))
        return [0.0] * len(prompts)

    model, samples = steps.build("grpo", adapter=adapter), []
    unchanged, expected = plain.copy_of(model), intervened.with_plain_hooks(plain.copy_of(model))
    settings = switch | {"batch_size": 4, "num_generations": 2, "top_k": 1, "max_completion_length": 20}
    arguments = {"reward_funcs": record, "interventions": intervened.interventions()}
    steps.make("GRPO", model, tmp_path, tiny.prompt_rows(2), settings, **arguments).train()
    assert len(samples) == 4
    for prompt, ids in samples:
        start = tiny.tokenizer().encode(prompt)
        assert ids == finished.greedy(expected, start, 20) != finished.greedy(unchanged, start, 20)


def test_the_sampler_that_runs_beside_the_update_has_them(tmp_path):
    def run(name, **settings):
        return trained(make_async(tmp_path / name, max_steps=3, **settings))

    entries = [Steer(U, hook_name="blocks.0.hook_resid_mid", strength=0.02), Watch(V, hook_name=LAST)]
    assert_same(run("beside", interventions=entries), run("in turn", interventions=entries, tool_threads=0))


def test_a_watch_feeds_rewards(tmp_path):
    intervened.rewards_by_watching({}, tmp_path)


@pytest.mark.parametrize("activation", ["relu", "topk"])
def test_latents_stand_for_their_decoder_rows_and_a_watch_gives_their_activations(activation):
    model, sae, ids, outputs = tiny.model(), random_sae(activation), torch.tensor([[5, 9, 30]]), []
    entries = [Watch(sae, [2, 7], name="w"), Ablate((sae, [2, 7])), Steer(sae, [1, 3], strength=2)]
    with model.model.layers[1].register_forward_hook(lambda _, args, output: outputs.append(output)):
        before = model(ids).logits
    with burnish.intervene(model, entries) as watched:
        found = model(ids).logits
    changed = intervened.without(outputs[0], sae.W_dec[[2, 7]]) + 2 * (sae.W_dec[1] + sae.W_dec[3])
    torch.testing.assert_close(found, model.lm_head(model.model.norm(changed)), atol=1e-4, rtol=0)
    torch.testing.assert_close(watched["w"], [sae.encode(outputs[0])[..., [2, 7]].mean(2)])
    assert watched["w"][0].any() and torch.equal(model(ids).logits, before)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "hybrid", "olmo2", "glm4", "experts"])
def test_the_stream_between_attention_and_the_mlp_is_changed_for_good(architecture):
    model = tiny.model(architecture, **{} if architecture in tiny.ARCHITECTURES else tiny._GROUPED).eval()
    entries = [Steer(U, hook_name="blocks.1.hook_resid_mid")]
    entries += [Watch(U, hook_name=f"blocks.1.hook_{name}", name=name) for name in ("resid_pre", "attn_out", "mlp_out")]
    with burnish.intervene(model, [*entries, Watch(U, hook_name=LAST, name="post")]) as watched:
        model(torch.tensor([[5, 9, 30]]))
    post = watched.pop("post")[0]
    torch.testing.assert_close(sum(values[0] for values in watched.values()) + U.norm(), post, atol=1e-4, rtol=0)


def test_yaml_gives_the_run_of_the_objects_and_the_saved_model_has_none(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sae, rows = random_sae(), tiny.completion_rows()
    write_sae(Path("sae"), sae.form, sae.state_dict())
    save_file({"direction": U.clone()}, "u.safetensors")
    np.save("v.npy", V.numpy())
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    lines = [
        "interventions:",
        "  - {type: steer, vector: u.safetensors, hook_name: model.layers.0, strength: 3e-1}",
        "  - {type: Ablate, sae: sae, latents: [2, 7]}",
        f"  - {{type: watch, vector: v.npy, hook_name: {LAST}, name: v}}",
    ]
    Path("run.yaml").write_text("\n".join(lines), encoding="utf-8")
    flags = f"--model_name_or_path {llama} --dataset_name rows.jsonl --use_cpu --bf16 false --max_steps 2"
    assert main(["sft", "--config", "run.yaml", *flags.split(), "--output_dir", "a", "--max_grad_norm", "0"]) == 0
    entries = [Steer(U, hook_name="model.layers.0", strength=0.3), Ablate(sae, [2, 7])]
    trainer = steps.make("SFT", llama, "b", rows, {"max_steps": 2}, interventions=entries)
    trainer.add_callback(tiny.At(1, lambda control: trainer.save_model("c")))
    trainer.train()
    torch.testing.assert_close(finished.opened("a").state_dict(), trainer.model.state_dict())
    assert '"watch/v"' in Path("a/metrics.jsonl").read_text(encoding="utf-8") and Path("c/config.json").exists()


def test_a_run_resumes_only_with_the_same_changes(llama, tmp_path):
    def run(name, entries, **options):
        settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "interventions": entries}
        trainer = steps.make("SFT", llama, tmp_path / name, tiny.completion_rows(), settings)
        trainer.train(**options)
        return trainer.model.state_dict()

    whole, saved = run("a", [Ablate(U, hook_name=LAST)]), tmp_path / "a" / "checkpoint-1"
    entries = [Ablate(U.tolist(), hook_name=LAST), Watch(V, hook_name=LAST)]
    assert_same(run("b", entries, resume_from_checkpoint=saved), whole)
    for entries in ([], [Ablate(V, hook_name=LAST)]):
        with pytest.raises(BurnishError, match="interventions: was Ablate"):
            run("c", entries, resume_from_checkpoint=saved)


def test_an_sae_is_trained_on_the_changed_activations(llama, tmp_path):
    entries = [Ablate(V, hook_name=LAST), Watch(V, hook_name=LAST, name="zero"), Steer(V, hook_name=LAST)]
    entries.append(Watch(V, hook_name=LAST, name="v"))
    settings = {"hook_name": LAST, "d_sae": 16, "k": 2, "max_steps": 2, "train_batch_size_tokens": 32}
    trainer = steps.make("SAE", llama, tmp_path, tiny.completion_rows(), settings, interventions=entries)
    assert (trainer.sae.b_dec @ V).item() == pytest.approx((V @ V).item(), rel=1e-4)
    trainer.train()
    assert tiny.logged(trainer, "watch/v") == pytest.approx([V.norm().item()] * 2, rel=1e-4)
    assert tiny.logged(trainer, "watch/zero") == pytest.approx([0, 0], abs=1e-5)


def test_a_new_strength_counts_any_thread_is_watched_and_a_copy_of_the_model_has_none():
    model, steer, ids = tiny.model(), Steer([U, V], hook_name=LAST), torch.tensor([[5, 9]])
    expected = model(ids).logits
    with burnish.intervene(model, [steer, Watch(V, hook_name=LAST, name="v")]) as watched, ThreadPoolExecutor() as pool:
        assert not torch.equal(pool.submit(model, ids).result().logits, expected) and len(watched["v"]) == 1
        assert torch.equal(deepcopy(model)(ids).logits, expected)
        steer.strength = 0
        assert torch.equal(model(ids).logits, expected)


def test_chat_steers_with_a_vector_or_with_latents(llama, tmp_path, monkeypatch, capsys):
    sae, model = random_sae(), finished.opened(llama)
    write_sae(tmp_path / "sae", sae.form, sae.state_dict())
    torch.save(sae.W_dec[3].clone(), tmp_path / "vector.pt")
    prompt = tiny.tokenizer().apply_chat_template(tiny.chat("hi"), add_generation_prompt=True)["input_ids"]
    unsteered = finished.greedy(model, prompt, 8)
    model.model.layers[1].register_forward_hook(lambda _, args, output: output + 0.7 * sae.W_dec[3])
    assert (expected := finished.greedy(model, prompt, 8)) != unsteered
    answer = burnish.chat(llama, "hi", interventions=Steer(sae, 3, strength=0.7), max_new_tokens=8)[1]["content"]
    assert answer == tiny.tokenizer().decode(expected, skip_special_tokens=True)
    printed = capsys.readouterr().out
    for flags in (f"{tmp_path}/sae --latents 3", f"{tmp_path}/vector.pt --hook_name {LAST}"):
        finished.pipe_in(monkeypatch, "hi\n")
        assert main(["chat", llama, "--max_new_tokens", "8", "--strength", "0.7", "--steer", *flags.split()]) == 0
        assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (lambda: Ablate(U), "needs a hook_name"),
        (lambda: Ablate(0 * U, hook_name=LAST), "is zero"),
        (lambda: Steer(U / 0, hook_name=LAST), "not finite"),
        (lambda: Steer(U, hook_name=LAST, strength="much"), "finite number"),
        (lambda: Ablate(random_sae(), [12]), "from 0 to 11"),
        (lambda: Ablate(random_sae(), torch.arange(12) == 3), "not a mask"),
        (lambda: Ablate(random_sae()), "latents must list"),
        (lambda: Ablate("missing.npy", hook_name=LAST), "cannot be read"),
        (lambda: Ablate(U[:9], hook_name=LAST), "width 9, but .* has width 32"),
        (lambda: Ablate(U, hook_name="blocks.2.hook_resid_post"), "has no hook"),
        (lambda: Steer(torch.ones(tiny.VOCABULARY), hook_name="lm_head"), "no full logits"),
        (lambda: [Watch(U, hook_name=LAST), Watch(V, hook_name=LAST)], "its own name"),
        (lambda: {"type": "steer", "vector": [1], "strenght": 2}, "Did you mean 'strength'"),
        (lambda: {"type": "ablate", "sae": "folder"}, "either a vector"),
        (lambda: {"vector": [1]}, "type is ablate"),
        (lambda: U, "not Tensor"),
    ],
)
def test_bad_input(entry, message, llama, tmp_path):
    with pytest.raises(BurnishError, match=message):
        steps.make("SFT", llama, tmp_path, tiny.completion_rows(), {}, interventions=entry())


def test_a_server_is_refused_since_it_would_sample_without_them(llama, tmp_path):
    settings = {"use_vllm": True, "vllm_mode": "server", "interventions": Ablate(U, hook_name=LAST)}
    with pytest.raises(BurnishError, match="cannot ablate or steer"):
        steps.make("GRPO", llama, tmp_path, tiny.prompt_rows(2), settings, reward_funcs=len)
