"""The plain computation that every fast path must equal: padded rows, eager attention, full logits, fp32."""

from copy import deepcopy
from functools import cache
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from burnish.models.neftune import sequence_noise
from burnish.utils.seeds import derive_seed

import tiny


def copy_of(model):
    model = deepcopy(model).float().eval()
    model.set_attn_implementation("eager")
    return model


@cache
def encode(prompt, completion):
    """Ids, and the index of the first trained one. The tests' texts do not merge where they meet."""
    tokenizer = tiny.tokenizer()
    return tokenizer.encode(prompt + completion + "<eos>"), len(tokenizer.encode(prompt))


def forward(model, sequences, **options):
    ids = pad_sequence([torch.tensor(row) for row, _ in sequences], batch_first=True)
    mask = pad_sequence([torch.ones(len(row), dtype=torch.long) for row, _ in sequences], batch_first=True)
    if getattr(model.config, "router_aux_loss_coef", 0):
        options["output_router_logits"] = True
    output = model(input_ids=ids, attention_mask=mask, use_cache=False, **options)
    output.logits = output.logits[:, -ids.shape[1] :]  # Virtual tokens come first.
    return output


def neftune(alpha, forward=forward):
    """Return a context in which the models that are trained get the first step's noise, a row at a time."""

    def noisy(model, sequences, **options):
        def add(module, args, output):
            output = output.clone()
            for row, (ids, _) in enumerate(sequences):
                noise = sequence_noise(torch.tensor(ids), output.shape[-1], derive_seed(42, "neftune", 0))
                output[row, : len(ids)] += alpha * noise * any(p.requires_grad for p in model.parameters())
            return output

        with model.get_input_embeddings().register_forward_hook(add):
            return forward(model, sequences, **options)

    return patch("plain.forward", noisy)


def distributions(model, sequences, temperature=1.0):
    """For each sequence, log-probabilities over the vocabulary at its trained tokens; and the balancing loss."""
    output = forward(model, sequences)
    logits = (output.logits[row, start - 1 : len(ids) - 1] for row, (ids, start) in enumerate(sequences))
    aux = getattr(output, "aux_loss", None)
    return [
        (row / temperature).log_softmax(-1) for row in logits
    ], 0 if aux is None else aux * model.config.router_aux_loss_coef


def logprobs(model, sequences, temperature=1.0):
    full, aux = distributions(model, sequences, temperature)
    return [row[range(len(row)), ids[start:]] for row, (ids, start) in zip(full, sequences, strict=True)], aux


def sft_loss(model, rows, loss_type="nll", label_smoothing_factor=0):
    sequences = [encode(row["prompt"], row["completion"]) for row in rows]
    if label_smoothing_factor:
        full, aux = distributions(model, sequences)
        targets = torch.tensor([token for ids, start in sequences for token in ids[start:]])
        return torch.nn.functional.cross_entropy(torch.cat(full), targets, label_smoothing=label_smoothing_factor) + aux
    scores, aux = logprobs(model, sequences)
    scores = torch.cat(scores)
    return -(scores * scores.exp().detach() if loss_type == "dft" else scores).mean() + aux


def gradients(model, loss):
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
    return dict(zip(named, found, strict=True))


def trained_gradients(trainer):
    """Train, and return the last step's loss and gradients. The trainer must not clip."""
    found = {}

    class Watch(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            parts = (
                (name, trainer._weights.as_shard(name, master.grad))
                for name, master in trainer._weights.masters.items()
            )
            found.update({name: shard.full_tensor().to("cpu", copy=True) for name, shard in parts})

    trainer.add_callback(Watch())
    trainer.train()
    return tiny.logged(trainer)[-1], found


def assert_same_step(trainer, model, loss, tolerance=2e-5):
    """The trainer's step has the loss and, weight by weight, the gradient of the plain `loss` of `model`."""
    expected = gradients(model, loss)
    found_loss, found = trained_gradients(trainer)
    assert abs(found_loss - loss.item()) <= tolerance * max(abs(loss.item()), 1)
    assert found.keys() == expected.keys()
    assert getattr(trainer, "padded_batches", None) != 0, "The padded path did not run."
    whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert whole > 0
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * (gradient.norm() + 0.05 * whole), name
