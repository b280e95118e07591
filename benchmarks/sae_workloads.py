"""TopK SAEs of 768 x 12,288 with k = 32 in batches of 4,096 tokens, in burnish and in SAELens."""

from dataclasses import dataclass, field

import rows

D_IN, D_SAE, K, BATCH, CONTEXT = 768, 12_288, 32, 4096, 128
MODEL, HOOK = "openai-community/gpt2", "transformer.h.6"
_BUFFER = 16  # batches that both shuffle together, and that a timed turn of `sae-gpt2` covers
_HELD_OUT_CONTEXTS = 96


def _clock(tick, every):
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            if state.global_step % every == 0:
                tick()

        on_train_begin = on_step_end

    return Clock()


def _device():
    from burnish.utils.hardware import find_device

    return str(find_device())


@dataclass(frozen=True)
class ReadyActivations:
    steps: int = 8
    steps_per_turn = 1
    peer = "sae_lens"
    peer_settings: dict = field(default_factory=lambda: {"defaults": {}, "autocast": {"autocast": True}})

    def run(self, library, variant, data_folder, steps, output_dir, tick):
        import torch

        torch.manual_seed(0)
        data = torch.randn(BATCH * (steps + 1), D_IN)
        if library == "burnish":
            import burnish

            args = burnish.SAEConfig(output_dir, d_sae=D_SAE, k=K, max_steps=steps, save_strategy="no")
            burnish.SAETrainer(args=args, activations=data, callbacks=[_clock(tick, 1)]).train()
            return {"result": "", "operations": 2 * BATCH * D_IN * D_SAE}

        from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
        from sae_lens.config import LoggingConfig, SAETrainerConfig
        from sae_lens.training.sae_trainer import SAETrainer

        def batches():
            for batch in data.split(BATCH):
                tick()
                yield batch

        sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=D_IN, d_sae=D_SAE, k=K, device=_device()))
        settings = {"logger": LoggingConfig(log_to_wandb=False), "device": _device(), **self.peer_settings[variant]}
        SAETrainer(SAETrainerConfig(BATCH * steps, BATCH, lr_end=3e-5, **settings), sae, batches()).fit()
        tick()
        return {"result": ""}


@dataclass(frozen=True)
class FromText:
    """Both get the same contexts, and both results are scored by `_scored` on the test text."""

    steps: int = 2 * _BUFFER
    steps_per_turn = _BUFFER
    peer = "sae_lens"
    peer_settings: dict = field(default_factory=lambda: {"defaults": {}})

    def run(self, library, variant, data_folder, steps, output_dir, tick):
        import datasets

        contexts = _contexts("wikitext2_valid.txt", data_folder)
        dataset = datasets.Dataset.from_dict({"input_ids": contexts})
        (self._burnish if library == "burnish" else self._sae_lens)(dataset, steps, output_dir, tick)
        return {"result": _scored(output_dir, _contexts("wikitext2_test.txt", data_folder)[:_HELD_OUT_CONTEXTS])}

    def _burnish(self, dataset, steps, output_dir, tick):
        import burnish

        settings = {"d_sae": D_SAE, "k": K, "hook_name": HOOK, "context_size": CONTEXT, "eval_tokens": 1024}
        args = burnish.SAEConfig(output_dir, training_tokens=steps * BATCH, save_strategy="no", **settings)
        trainer = burnish.SAETrainer(MODEL, args, dataset, callbacks=[_clock(tick, _BUFFER)])
        trainer.train()
        trainer.save_model()

    def _sae_lens(self, dataset, steps, output_dir, tick):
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
            training_tokens=steps * BATCH,
            exclude_special_tokens=True,
            device=_device(),
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
            output_path=output_dir,
            checkpoint_path=output_dir,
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
    """In fp32, without each context's first position."""
    import torch

    import burnish
    from burnish.config.sae import CaptureConfig
    from burnish.data.loading import load_examples
    from burnish.sae.activations import ActivationExtractor, TextActivations
    from burnish.sae.evaluation import Scores

    extractor, scores = ActivationExtractor(MODEL, None, CaptureConfig()), Scores(burnish.SAE.from_pretrained(folder))
    extractor.load(torch.device(_device()), torch.float32)
    encoded = load_examples(
        [{"input_ids": ids} for ids in contexts], "test", extractor.preprocessor, training=False
    ).items
    for piece in TextActivations(extractor, encoded, [HOOK]).pieces(1024):
        activations = piece.read(piece.chunks)[HOOK]
        scores.add(activations, activations)
    return "explained variance {explained_variance:.3f} at L0 {l0:.0f}".format(**scores.metrics())
