"""SAEs on a language model: hooks, contexts, splicing, the cache and the commands."""

import json

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Gemma3Config

from burnish import SAE, BurnishError, SAEConfig, SAETrainer
from burnish.cli import main
from burnish.models.batch import TokenBudget
from burnish.models.hooks import find_hook_point
from burnish.sae.activations import ActivationStream, TensorActivations

import plain
import tiny

ROWS = [{"text": tiny.words(5 + 7 * (index % 9), index)} for index in range(60)]
HOOK = "blocks.0.hook_resid_post"


def make(folder, model=None, rows=ROWS, **fields):
    fields = {
        "d_sae": 64,
        "k": 8,
        "train_batch_size_tokens": 64,
        "max_steps": 20,
        "context_size": 24,
        "hook_name": HOOK,
    } | fields
    return SAETrainer(model or tiny.model(), SAEConfig(**tiny.settings(folder, **fields)), rows, None, tiny.tokenizer())


def read(source):
    return source.read(source.chunks)


def outputs(model, module, contexts):
    """A module's output after the first position, from the model's own forward pass on one context at a time."""
    recorded = []
    with module.register_forward_hook(
        lambda _, args, out: recorded.append((out if torch.is_tensor(out) else out[0])[0, 1:])
    ):
        for context in contexts:
            model(torch.tensor(context.ids)[None].long())
    return torch.cat(recorded).detach()


@pytest.mark.parametrize(
    ("architecture", "hook", "path"),
    [
        ("llama", HOOK, "model.layers.0"),
        ("llama", "blocks.1.hook_resid_pre", "model.layers.0"),
        ("llama", "blocks.1.hook_mlp_out", "model.layers.1.mlp"),
        ("llama", "blocks.1.hook_attn_out", "model.layers.1.self_attn"),
        ("llama", "model.layers.1.mlp:input", "model.layers.1.post_attention_layernorm"),
        ("llama", "layers.1.mlp.up_proj", "model.layers.1.mlp.up_proj"),
        ("llama", "model", "model.norm"),
        ("gemma2", "blocks.0.hook_mlp_out", "model.layers.0.post_feedforward_layernorm"),
        ("gpt2", "blocks.1.hook_resid_post", "transformer.h.1"),
        ("hybrid", "blocks.1.hook_resid_post", "model.layers.1"),
    ],
)
def test_a_hook_gives_the_models_own_values_however_contexts_are_batched(architecture, hook, path, tmp_path):
    model = plain.copy_of(tiny.model(architecture))
    source = make(tmp_path, tiny.model(architecture), ROWS[:18], hook_name=hook).train_examples
    assert all(context.ids[0] == 1 and len(context) <= 24 for context in source.contexts)
    expected = outputs(model, model.get_submodule(path), source.contexts)
    for tokens in (1, 100, 9999) if hook == HOOK else (100,):
        source.extractor.model.budget = TokenBudget(tokens, tokens)
        torch.testing.assert_close(read(source)[hook], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "hook", "path"),
    [
        ("llama", "attn.hook_z", "model.layers.1.self_attn.o_proj"),
        ("llama", "mlp.hook_post", "model.layers.1.mlp.down_proj"),
        ("llama", "hook_resid_mid", "model.layers.1.post_attention_layernorm"),
        ("gemma2", "hook_resid_mid", "model.layers.1.pre_feedforward_layernorm"),
        ("gpt2", "hook_z", "transformer.h.1.attn.c_proj"),
        ("gpt2", "mlp.hook_post", "transformer.h.1.mlp.c_proj"),
        ("gpt_neox", "mlp.hook_post", "gpt_neox.layers.1.mlp.dense_4h_to_h"),
    ],
)
def test_a_hook_inside_a_layer_gives_the_input_of_a_module(architecture, hook, path, tmp_path):
    model = tiny.model(architecture, intermediate_size=48)
    source = make(tmp_path, model, ROWS[:18], hook_name=f"blocks.1.{hook}").train_examples.split(1)[0]
    inputs, model = [], plain.copy_of(model)
    model.get_submodule(path).register_forward_pre_hook(lambda _, args: inputs.append(args[0][0, 1:]))
    model(torch.tensor(source.contexts[0].ids)[None].long())
    torch.testing.assert_close(read(source)[f"blocks.1.{hook}"], inputs[0], atol=1e-4, rtol=1e-4)


def test_attention_beside_the_mlp_has_no_stream_between_them():
    with pytest.raises(BurnishError, match="has no hook"):
        find_hook_point(tiny.model("gpt_neox", intermediate_size=48), "blocks.0.hook_resid_mid")


def test_blocks_are_the_language_models_when_it_also_has_a_vision_tower():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = shape | {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 1, "head_dim": 8}
    model = AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=shape))
    assert find_hook_point(model, HOOK).module is model.model.language_model.layers[0]


def test_padding_and_start_tokens_are_left_out_unless_asked_for(tmp_path):
    rows = [{"input_ids": [1, 9, 0, 0, 1, 10]}, {"messages": tiny.chat("q", "r")}] * 2
    for excludes, kept in ((True, [0, 1, 0, 0, 0, 1]), (False, [1] * 6)):
        trainer = make(tmp_path, rows=rows, train_batch_size_tokens=8, context_size=64, exclude_special_tokens=excludes)
        assert trainer.train_examples.contexts[-2].loss_mask.tolist() == kept


def test_one_pass_feeds_several_hooks_and_ends_at_the_last(tmp_path):
    model, calls = tiny.model(), []
    source = make(tmp_path, model, hook_name=["blocks.0.hook_attn_out", "blocks.0.hook_mlp_out"]).train_examples.split(
        50
    )[0]
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    assert len(read(source)) == 2 and calls == [0]


def test_an_adapter_is_part_of_the_model(tmp_path):
    model = get_peft_model(tiny.model(), LoraConfig(init_lora_weights=False))
    source = make(tmp_path, model, hook_name="model.layers.1").train_examples
    expected = outputs(model, model.get_base_model().model.layers[1], source.contexts)
    torch.testing.assert_close(read(source)["model.layers.1"], expected, atol=1e-4, rtol=1e-4)


def test_a_stream_gives_each_token_once_an_epoch_wherever_it_is_cut(tmp_path):
    for source in (make(tmp_path).train_examples, TensorActivations({HOOK: torch.randn(50, 3)})):
        stream, size = ActivationStream(source, 0, True), len(source)
        whole = stream.read(0, 3 * size)[HOOK]
        for epoch in whole.split(size):
            torch.testing.assert_close(
                epoch[:, 0].sort().values, read(source)[HOOK][:, 0].sort().values, atol=1e-4, rtol=0
            )
        for start, stop in ((3, 10), (size - 7, 2 * size + 5)):
            torch.testing.assert_close(stream.read(start, stop)[HOOK], whole[start:stop], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
def test_cross_entropy_with_the_sae_spliced_in(architecture, tmp_path, capsys):
    trainer = make(tmp_path, tiny.model(architecture), training_tokens=6000, max_steps=-1)
    trainer.train()
    assert "6,016 training tokens go 3." in capsys.readouterr().err
    metrics, model, sae = trainer.state.log_history[-2], plain.copy_of(tiny.model(architecture)), trainer.sae

    def loss(change):
        def splice(module, args, output):
            return torch.cat([output[:, :1], change(output[:, 1:])], dim=1)

        rows = [torch.tensor(context.ids).long() for context in trainer.eval_examples[""].contexts]
        with model.model.layers[0].register_forward_hook(splice):
            return (
                torch.cat([F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in rows])
                .mean()
                .item()
            )

    clean, spliced, ablated = loss(lambda values: values), loss(sae), loss(torch.zeros_like)
    assert metrics["eval_ce_loss_increase"] == pytest.approx(spliced - clean, abs=1e-5)
    assert metrics["eval_ce_loss_score"] == pytest.approx((ablated - spliced) / (ablated - clean), abs=1e-3)


def test_a_transcoder_of_an_mlp(tmp_path):
    hooks = {"hook_name": "blocks.0.mlp.hook_in", "hook_name_out": "blocks.0.hook_mlp_out"}
    trainer = make(tmp_path, max_steps=150, learning_rate=0.02, skip_connection=True, **hooks)
    trainer.train()
    assert tiny.logged(trainer, "eval_explained_variance")[-1] > 0.5
    assert tiny.logged(trainer, "eval_l0")[-1] == pytest.approx(8, rel=0.2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hook_name": "blocks.0.hook_resid_pst"}, "Did you mean 'blocks.0.hook_resid_post'"),
        ({"hook_name": "model.layers.7"}, "Did you mean 'model.layers.1'"),
        ({"train_batch_size_tokens": 4096}, "less than one batch"),
        ({"rows": [{"topic": "q"}]}, "row 1: it needs 'text'"),
    ],
)
def test_bad_input(fields, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        make(tmp_path, **fields)


def test_the_commands(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("burnish.sae.cache._SHARD_TOKENS", 700)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS), encoding="utf-8")
    text = ["--model_name_or_path", llama, "--dataset_name", "rows.json", "--bf16", "false", "--context_size", "24"]
    small = ["--d_sae", "64", "--k", "8", "--train_batch_size_tokens", "64", "--max_steps", "100"]
    assert main(["sae", *text, *small, "--eval_dataset_name", "rows.json", "--output_dir", "direct"]) == 0
    logged = json.loads((tmp_path / "direct" / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1])
    assert main(["cache-activations", *text, "--output_dir", "cache"]) == 0
    assert main(["cache-activations", *text, "--output_dir", "cache"]) == 2
    assert main(["sae", *small, "--cached_activations_path", "cache", "--output_dir", "cached"]) == 0
    assert SAE.from_pretrained("cached").hook_name == "blocks.1.hook_resid_post"

    def evaluated(folder):
        capsys.readouterr()
        assert main(["sae-eval", "--sae", folder, "--dataset_name", "rows.json", "--bf16", "false"]) == 0
        return json.loads(capsys.readouterr().out)

    direct = evaluated("direct")
    assert all(logged[f"eval_{name}"] == pytest.approx(direct[name]) for name in direct.keys() - {"tokens"})
    assert evaluated("cached")["explained_variance"] == pytest.approx(direct["explained_variance"], abs=0.05)

    shard = tmp_path / "cache" / "shard-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert main(["sae", *small, "--cached_activations_path", "cache", "--output_dir", "other"]) == 2
    assert "Cannot read the activations in cache" in capsys.readouterr().err
