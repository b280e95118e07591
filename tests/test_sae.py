"""SAEs on ready activations."""

import json

import pytest
import torch
import torch.nn.functional as F
from marks import on_gpu
from safetensors.torch import save_file

from burnish import SAE, BurnishError, SAEConfig, SAETrainer
from burnish.kernels import sparse, sparse_rows
from burnish.sae.architectures import ARCHITECTURES
from burnish.sae.evaluation import Scores
from burnish.sae.files import SAEFormat
from burnish.utils.modules import GradientBuffer

import plain
import tiny


def planted(tokens=20_000, width=32, features=64, active=3):
    torch.manual_seed(0)
    dictionary = F.normalize(torch.randn(features, width))
    codes = torch.zeros(tokens, features).scatter_(1, torch.rand(tokens, features).topk(active).indices, 1.0)
    return codes * (0.5 + torch.rand_like(codes)) @ dictionary, dictionary


DATA, DICTIONARY = planted()
PAIRS = {"in": DATA * 3 + 1, "out": DATA.tanh()[:, :20] - 2}
TRANSCODER = {"hook_name": "in", "hook_name_out": "out", "activations": PAIRS}


def make(folder, activations=DATA, **fields):
    fields = {"d_sae": 100, "k": 4, "train_batch_size_tokens": 256, "max_steps": 30, "logging_steps": 1000} | fields
    return SAETrainer(args=SAEConfig(**tiny.settings(folder, **fields)), activations=activations)


def dense_loss(training_sae, inputs, targets):
    """The loss of the TopK family by autograd on dense matrices."""
    k, kind = training_sae.spec.k, training_sae.args.architecture
    inputs, targets = training_sae.normalize({training_sae.spec.hook_out: targets, training_sae.spec.hook: inputs})
    residual = targets - training_sae.offset - (0 if training_sae.skip is None else inputs @ training_sae.skip.T)
    inputs = inputs if training_sae.spec.hook_out else inputs - training_sae.offset
    pre_acts = inputs @ training_sae.encoder.T + training_sae.bias
    threshold = (
        pre_acts.topk(k).values[:, -1:] if kind == "topk" else pre_acts.flatten().topk(k * len(pre_acts)).values[-1]
    )
    latents = pre_acts.relu() * (pre_acts >= threshold)
    if kind == "jumprelu":
        ratios = (pre_acts / training_sae.log_threshold.exp()).detach()
        ranked = ratios.flatten().topk(round(1.2 * k * len(pre_acts))).values
        threshold, band = ranked[k * len(pre_acts) - 1], ranked[k * len(pre_acts) - 1] - ranked[-1]
        near = (ratios >= ranked[-1]) & (ratios <= threshold + band)
        mean = (training_sae.log_threshold * near).sum() / near.sum()
        slope = near * (mean - training_sae.log_threshold) * threshold / (2 * band)
        latents = pre_acts.relu() * ((ratios >= threshold) + slope - slope.detach())
    widths = getattr(training_sae, "widths", [None])
    loss = sum((residual - latents[:, :width] @ training_sae.decoder[:width]).square().sum() for width in widths)
    dead_scores = (inputs.detach() @ training_sae.encoder.T + training_sae.bias).masked_fill(
        training_sae.silence < 10**6, -1e9
    )
    revived = dead_scores * (dead_scores >= dead_scores.topk(k).values[:, -1:]) @ training_sae.decoder
    return (loss + ((residual - latents @ training_sae.decoder).detach() - revived).square().sum() / 32) / len(inputs)


@pytest.mark.parametrize(("tile", "use_cpu"), [(1 << 10, True), (1 << 22, True), pytest.param(1, False, marks=on_gpu)])
@pytest.mark.parametrize(
    "fields",
    [
        *({"architecture": name} for name in ("topk", "batchtopk", "matryoshka_batchtopk", "jumprelu")),
        {"k": 20},
        TRANSCODER | {"skip_connection": True},
    ],
    ids=range(6),
)
def test_the_sparse_path_gives_the_dense_gradient(fields, tile, use_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "_CPU_TILE", tile)
    monkeypatch.setattr(sparse_rows, "_CPU_TILE", tile)
    monkeypatch.setattr("burnish.sae.training_sae.TrainingSAE.remove_parallel_gradient", lambda self, gradient: None)
    trainer = make(tmp_path, max_steps=1, dead_after_tokens=10**6, use_cpu=use_cpu, **fields)
    (training_sae,) = trainer._training_saes
    torch.manual_seed(1)
    for weight in training_sae.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    training_sae.silence[::2] = 10**6
    batch = [values.to(trainer.args.device) for values in trainer._tokens.read(0, 256).values()]
    plain.assert_same_step(trainer, trainer._module, dense_loss(training_sae, batch[0], batch[-1]))


def test_autograd_grad_gets_the_decoders_gradient_and_leaves_the_steps_sum_alone():
    weight, values = torch.ones(3, 2, requires_grad=True), torch.tensor([2.0, 5.0])
    selection = sparse.Selection(torch.tensor([0, 1]), torch.tensor([2, 0]), values, (2, 3))
    buffer, expected = GradientBuffer(torch.empty(3, 2)), [[5, 5], [0, 0], [2, 2]]
    (gradient,) = torch.autograd.grad(sparse.SparseDecode.apply(values, weight, selection, buffer).sum(), weight)
    assert gradient.tolist() == expected and not buffer.total().any()
    sparse.SparseDecode.apply(values, weight, selection, buffer).sum().backward()
    assert buffer.total().tolist() == expected and weight.grad is None


@pytest.mark.parametrize("has_hook", [False, True])
def test_the_sparse_kernels_bypass_autograd_unless_a_weight_has_hooks(has_hook, tmp_path, monkeypatch):
    trainer = make(tmp_path, max_steps=1)
    (training_sae,) = trainer._training_saes
    returned, seen, weight_gradient = [], [], sparse.Selection.weight_gradient

    def record(*arguments):
        returned.append(weight_gradient(*arguments))
        return returned[-1]

    monkeypatch.setattr(sparse.Selection, "weight_gradient", record)
    if has_hook:
        training_sae.encoder.register_hook(lambda gradient: seen.append(gradient.any()) or 0 * gradient)
    _, gradients = plain.trained_gradients(trainer)
    assert [gradient is not None for gradient in returned] == [False, has_hook]  # the decoder, then the encoder
    assert seen == [True] * has_hook and gradients["0.encoder"].any() != has_hook


def test_the_auxiliary_loss_moves_dead_latents_and_not_the_decoder_bias(tmp_path):
    (training_sae,) = make(tmp_path, DATA + 100, dead_after_tokens=1000)._training_saes
    training_sae.offset.data += 50
    training_sae.silence[:50] = 1000
    training_sae.terms({"activations": DATA[:2000] + 100 + 50 / training_sae.scale_in})["aux_loss"].total.backward()
    assert training_sae.offset.grad is None
    for weight in (training_sae.encoder, training_sae.decoder):
        assert weight.grad[:50].any(1).all() and not weight.grad[50:].any()


def test_the_auxiliary_loss_revives_latents(tmp_path):
    def dead(coefficient):
        trainer = make(tmp_path, max_steps=300, aux_loss_coefficient=coefficient, d_sae=64, k=3, learning_rate=0.03)
        trainer._training_saes[0].bias.data[::2] = -5
        trainer.train()
        return tiny.logged(trainer, "eval_dead_latents")[-1]

    assert dead(0) == 32 and dead(1 / 32) < 16


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_planted_dictionary_is_recovered(architecture, tmp_path):
    trainer = make(
        tmp_path, DATA * 30 + 5, architecture=architecture, k=4, d_sae=128, max_steps=1200, learning_rate=0.01
    )
    trainer.train()
    assert (DICTIONARY @ trainer.sae.W_dec.T).amax(1).mean() >= 0.9
    torch.testing.assert_close(trainer.sae.W_dec.norm(dim=1), torch.ones(128))
    assert tiny.logged(trainer, "eval_explained_variance")[-1] > 0.75


@pytest.mark.parametrize("k", tiny.quick([4, 16], 4))
@pytest.mark.parametrize("architecture", ["jumprelu", "batchtopk", "gated", "standard"])
def test_the_target_l0_is_met(architecture, k, tmp_path):
    trainer = make(tmp_path, planted(active=20)[0], architecture=architecture, k=k, max_steps=400)
    trainer.train()
    assert tiny.logged(trainer, "eval_l0")[-1] == pytest.approx(k, rel=0.2)


def test_a_missed_l0_is_announced(tmp_path, capsys):
    make(tmp_path, architecture="jumprelu", k=95, max_steps=2).train()
    assert "missed its target" in capsys.readouterr().err


VARIANTS = [
    *({"architecture": name, "activations": DATA * 30 + 100} for name in ARCHITECTURES),
    TRANSCODER | {"architecture": "batchtopk"},
    TRANSCODER | {"skip_connection": True},
]


@pytest.mark.parametrize("fields", VARIANTS, ids=range(len(VARIANTS)))
def test_each_save_matches_the_trainer_on_raw_inputs(fields, tmp_path):
    trainer = make(tmp_path, save_strategy="steps", save_steps=20, max_steps=40, **fields)
    (training_sae,), data, seen = trainer._training_saes, fields["activations"], {}
    inputs, targets = (values[:2000] for values in (data.values() if isinstance(data, dict) else (data, data)))

    def note(control=None):
        """Record the training SAE's own output, with a saved SAE's threshold in place of its selection."""
        scaled, _ = training_sae.normalize({training_sae.spec.hook_out: targets, training_sae.spec.hook: inputs})
        centred = scaled - (0 if training_sae.input_bias is None else training_sae.offset)
        if "threshold" in (latent_tensors := training_sae.latent_tensors()):
            pre_acts = centred @ training_sae.encoder.T + training_sae.bias
            latents = pre_acts * (pre_acts > latent_tensors["threshold"])
            output, fire_count = latents @ training_sae.decoder, latents.count_nonzero()
        else:
            output, fire_count, _ = training_sae.reconstruct(centred, centred)
        output = output + training_sae.offset + (0 if training_sae.skip is None else scaled @ training_sae.skip.T)
        seen[trainer.state.global_step] = (
            (output / training_sae.scale_out + training_sae.mean_out).detach(),
            int(fire_count.sum()),
        )

    trainer.add_callback(tiny.At(20, note))
    trainer.train()
    trainer.save_model(tmp_path / "final")
    note()
    for step, folder in ((20, "checkpoint-20"), (40, "final")):
        sae, (output, fire_count) = SAE.from_pretrained(tmp_path / folder), seen[step]
        assert ((sae(inputs) - output).norm(dim=1) < 1e-3 * targets.std()).float().mean() > 0.995
        assert sae.encode(inputs).count_nonzero() == pytest.approx(fire_count, rel=1e-3)


@pytest.mark.peers
@pytest.mark.parametrize("fields", VARIANTS, ids=range(len(VARIANTS)))
def test_sae_lens_opens_each_save_with_equal_outputs(fields, tmp_path):
    import sae_lens

    trainer = make(tmp_path, **{"hook_name": "blocks.1.hook_resid_post"} | fields)
    trainer.train()
    trainer.save_model()
    theirs, data = sae_lens.SAE.load_from_disk(tmp_path), fields["activations"]
    inputs = (data["in"] if isinstance(data, dict) else data)[:200]
    torch.testing.assert_close(
        (theirs.encode(inputs), theirs(inputs)), (trainer.sae.encode(inputs), trainer.sae(inputs)), atol=1e-4, rtol=1e-5
    )
    assert theirs.cfg.metadata.hook_name == trainer.sae.hook_name


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Standard", {"apply_b_dec_to_input": False}),
        ("Gated", {}),
        ("JumpReLU", {}),
        ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_a_folder_from_sae_lens_opens(name, options, tmp_path):
    import sae_lens

    torch.manual_seed(0)
    theirs = getattr(sae_lens, f"{name}SAE")(getattr(sae_lens, f"{name}SAEConfig")(d_in=32, d_sae=50, **options))
    for weight in theirs.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    theirs.save_model(tmp_path)
    torch.testing.assert_close(SAE.from_pretrained(tmp_path)(DATA[:100]), theirs(DATA[:100]))


def test_a_folder_from_sparsify_opens(tmp_path):
    torch.manual_seed(0)
    shapes = {"encoder.weight": (50, 32), "encoder.bias": (50,), "W_dec": (50, 32), "b_dec": (32,)}
    weight, bias, decoder, offset = (tensors := {name: torch.randn(shape) for name, shape in shapes.items()}).values()
    save_file(tensors, tmp_path / "sae.safetensors")
    (tmp_path / "cfg.json").write_text('{"k": 3, "d_in": 32, "num_latents": 50}', encoding="utf-8")
    values, latents = F.linear(DATA[:9] - offset, weight, bias).relu().topk(3)
    torch.testing.assert_close(
        SAE.from_pretrained(tmp_path)(DATA[:9]), (values[..., None] * decoder[latents]).sum(1) + offset
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "abstopk"}, "architecture 'abstopk' is unknown"),
        ({"architecture": "standard"}, "has a k"),
        ({"k": 500}, "k must lie between"),
        ({"normalize_activations": "layer_norm"}, "not supported"),
        ({"metadata": {"burnish_format": 2}}, "format 2"),
    ],
)
def test_a_topk_save_stays_topk_or_is_refused(change, message, tmp_path):
    make(tmp_path).save_model()
    assert SAE.from_pretrained(tmp_path).encode(DATA.view(100, -1, 32)).count_nonzero(-1).max() == 4
    config = json.loads((tmp_path / "cfg.json").read_text(encoding="utf-8"))
    (tmp_path / "cfg.json").write_text(json.dumps(config | change), encoding="utf-8")
    with pytest.raises(BurnishError, match=message):
        SAE.from_pretrained(tmp_path)


def test_predicting_the_mean_explains_nothing_whatever_the_offset_and_the_batches():
    data = DATA[DATA[:, 0].argsort()] + 100
    tensors = {"W_enc": torch.zeros(32, 4), "b_enc": torch.zeros(4), "W_dec": torch.zeros(4, 32), "b_dec": data.mean(0)}
    scores = Scores(SAE(SAEFormat("relu"), tensors))
    for batch in data.split([3, 15_000, 4997]):
        scores.add(batch, batch)
    assert scores.metrics()["explained_variance"] == pytest.approx(0, abs=1e-6)


def test_each_sae_of_a_sweep_equals_its_own_run(tmp_path):
    sweep, alone = make(tmp_path / "sweep", k=[2, 6], d_sae=[48, 80]), make(tmp_path / "alone", k=6, d_sae=48)
    sweep.train(), alone.train(), sweep.save_model()
    assert list(sweep.saes) == ["d48-k2", "d48-k6", "d80-k2", "d80-k6"]
    saved = SAE.from_pretrained(tmp_path / "sweep" / "d48-k6")
    torch.testing.assert_close(saved.state_dict(), alone.sae.state_dict(), atol=0, rtol=0)
    assert tiny.logged(sweep, "eval_d48-k6/l0") == tiny.logged(alone, "eval_l0")


def test_a_save_replaces_earlier_saes_when_asked_and_never_a_model(tmp_path):
    make(tmp_path / "out").save_model(tiny.save(tmp_path))
    assert (tmp_path / "model.safetensors").exists()
    make(tmp_path / "out").save_model()
    make(tmp_path / "out", k=[2, 3], overwrite_output_dir=True).save_model()
    with pytest.raises(BurnishError, match="These do: k2, k3"):
        SAE.from_pretrained(tmp_path / "out")


def test_held_out_activations_of_another_width_are_refused_before_training():
    with pytest.raises(BurnishError, match="maps width 32 to 32, not 8 to 8"):
        SAETrainer(args=SAEConfig(d_sae=64), activations=DATA, eval_dataset=DATA[:, :8])


def test_bf16_products_learn_as_well(tmp_path):
    trainers = [make(tmp_path, bf16=bf16, max_steps=200) for bf16 in (False, True)]
    for trainer in trainers:
        trainer.train()
    assert tiny.logged(trainers[0], "eval_loss") == pytest.approx(tiny.logged(trainers[1], "eval_loss"), abs=0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"k": 101}, "k=101 is more than"),
        ({"d_sae": None, "expansion_factor": 1, "k": 33}, "k=33 is more than"),
        ({"d_in": 64}, "d_in=64 does not fit"),
        ({"architecture": "relu"}, "it should be 'topk'"),
        ({"activations": DATA[:200]}, "less than one batch"),
        ({"activations": DATA.index_fill(0, torch.tensor([17_000]), torch.inf)}, "1 of .* are not finite"),
        ({"activations": DATA[0]}, r"\[tokens, width\]"),
        ({"activations": None}, "needs one of"),
        ({"l1_coefficient": 2}, "is for the standard and gated"),
    ],
    ids=range(9),
)
def test_bad_input(fields, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        make(tmp_path, **fields)
