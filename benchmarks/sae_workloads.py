"""TopK SAEs in burnish and in SAELens: by default of 768 x 12,288 with k = 32, in batches of 4,096 tokens."""

from dataclasses import dataclass, field

import rows
from worker import current_device, timing_callback

D_IN, D_SAE, K, BATCH, CONTEXT = 768, 12_288, 32, 4096, 128
MODEL, HOOK = "openai-community/gpt2", "transformer.h.6"
_BUFFER = 16  # batches that both shuffle together, and that a timed turn of `sae-gpt2` covers
_HELD_OUT_CONTEXTS = 96
_STEP_SETTINGS = {"defaults": {}, "best": {"autocast": True}, "sparse": {"use_sparse_activations": True}}


@dataclass(frozen=True)
class ReadyActivations:
    d_in: int = D_IN
    d_sae: int = D_SAE
    k: int = K
    batch: int = BATCH
    steps: int = 8
    peer_settings: dict = field(default_factory=_STEP_SETTINGS.copy)
    data_folder: str | None = None  # It is not read, since the activations are random.
    steps_per_turn = 1
    peer = "sae_lens"

    def run(self, library, settings, folder, tick):
        import torch

        torch.manual_seed(0)
        data = torch.randn(self.batch * (self.steps + 1), self.d_in, device=current_device())
        train = {"burnish": self._burnish, "sae_lens": self._sae_lens, "torch": self._dense}[library]
        train(data, settings, folder, tick)
        return {"result": "", "operations": 2 * self.batch * self.d_in * self.d_sae}  # the encoder's product alone

    def _burnish(self, data, settings, folder, tick):
        import burnish

        sizes = {"d_sae": self.d_sae, "k": self.k, "train_batch_size_tokens": self.batch, "eval_tokens": self.batch}
        args = burnish.SAEConfig(str(folder), max_steps=self.steps, save_strategy="no", **sizes, **settings)
        burnish.SAETrainer(args=args, activations=data, callbacks=[timing_callback(tick)]).train()

    def _sae_lens(self, data, settings, folder, tick):
        from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
        from sae_lens.config import LoggingConfig, SAETrainerConfig
        from sae_lens.training.sae_trainer import SAETrainer

        device = current_device()
        sizes = {"d_in": self.d_in, "d_sae": self.d_sae, "k": self.k, "device": device}
        is_sparse = settings.pop("use_sparse_activations", False)
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(**sizes, use_sparse_activations=is_sparse))
        settings = {"logger": LoggingConfig(log_to_wandb=False), "device": device, "lr_end": 3e-5, **settings}
        config = SAETrainerConfig(self.batch * self.steps, self.batch, **settings)
        SAETrainer(config, sae, self._batches(data, tick)).fit()
        tick()

    def _dense(self, data, settings, folder, tick):
        """Plain torch: dense products under autocast, fused Adam and unit decoder rows, with no auxiliary loss."""
        import torch

        encoder = torch.nn.Linear(self.d_in, self.d_sae, device=data.device)
        decoder = torch.nn.Linear(self.d_sae, self.d_in, device=data.device)
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-4, fused=True)
        for batch in self._batches(data, tick):
            with torch.autocast(data.device.type, torch.bfloat16):
                scores = encoder(batch - decoder.bias)
                values, indices = scores.topk(self.k, sorted=False)
                output = decoder(torch.zeros_like(scores).scatter_(1, indices, values.relu()))
            (output.float() - batch).square().sum(1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            decoder.weight.data /= decoder.weight.data.norm(dim=0)
        tick()

    def _batches(self, data, tick):
        for batch in data.split(self.batch)[: self.steps]:
            tick()
            yield batch


@dataclass(frozen=True)
class FromText:
    """Both get the same contexts, and both results are scored by `_scored` on the test text."""

    steps: int = 2 * _BUFFER
    data_folder: str | None = None
    steps_per_turn = _BUFFER
    peer = "sae_lens"
    peer_settings: dict = field(
        default_factory=lambda: {"defaults": {}, "best": {"autocast": True, "autocast_lm": True}}
    )

    def run(self, library, settings, folder, tick):
        import datasets

        contexts, output_dir = _contexts("wikitext2_valid.txt", self.data_folder), str(folder)
        dataset = datasets.Dataset.from_dict({"input_ids": contexts})
        (self._burnish if library == "burnish" else self._sae_lens)(dataset, settings, output_dir, tick)
        held_out = _contexts("wikitext2_test.txt", self.data_folder)[:_HELD_OUT_CONTEXTS]
        return {"result": _scored(output_dir, held_out)}

    def _burnish(self, dataset, settings, output_dir, tick):
        import burnish

        settings = settings | {"d_sae": D_SAE, "k": K, "hook_name": HOOK, "context_size": CONTEXT, "eval_tokens": 1024}
        args = burnish.SAEConfig(output_dir, training_tokens=self.steps * BATCH, save_strategy="no", **settings)
        trainer = burnish.SAETrainer(MODEL, args, dataset, callbacks=[timing_callback(tick, _BUFFER)])
        trainer.train()
        trainer.save_model()

    def _sae_lens(self, dataset, settings, output_dir, tick):
        import sae_lens
        from sae_lens.training.sae_trainer import SAETrainer

        step = SAETrainer.step

        def timed_step(trainer, batch):  # it has no callbacks
            output = step(trainer, batch)
            if (trainer.n_training_steps + 1) % _BUFFER == 0:
                tick()
            return output

        SAETrainer.step = timed_step
        config = sae_lens.LanguageModelSAERunnerConfig(
            sae=sae_lens.TopKTrainingSAEConfig(d_in=D_IN, d_sae=D_SAE, k=K),
            model_name=MODEL,
            model_class_name="AutoModelForCausalLM",
            hook_name=HOOK,
            context_size=CONTEXT,
            training_tokens=self.steps * BATCH,
            exclude_special_tokens=True,
            device=current_device(),
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
            output_path=output_dir,
            checkpoint_path=output_dir,
            **settings,
        )
        runner = sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=dataset)
        tick()
        runner.run()


def _contexts(name, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids, size = tokenizer.encode(rows.load(name, folder), verbose=False), CONTEXT - 1
    return [[tokenizer.bos_token_id, *ids[start : start + size]] for start in range(0, len(ids) - size, size)]


def _scored(folder, contexts):
    """In fp32 on the CPU, without each context's first position."""
    import torch
    from transformers import AutoModel

    import burnish

    model, sae, outputs = AutoModel.from_pretrained(MODEL), burnish.SAE.from_pretrained(folder), []
    model.h[6].register_forward_hook(lambda module, inputs, output: outputs.append(output[:, 1:].flatten(0, 1)))
    del model.h[7:]
    errors, active = 0.0, 0
    with torch.no_grad():
        for batch in torch.tensor(contexts).split(8):
            model(batch, use_cache=False)
            latents = sae.encode(outputs[-1])
            errors += (sae.decode(latents) - outputs[-1]).square().sum()
            active += latents.count_nonzero()
    activations = torch.cat(outputs)
    explained = 1 - errors / (activations - activations.mean(0)).square().sum()
    return f"explained variance {explained:.3f} at L0 {active / len(activations):.0f}"
