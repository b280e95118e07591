"""How good the SAEs are that the defaults give.

    python sae_features.py                                    the true features of `sae_lens.synthetic` that they find
    python sae_features.py --data FOLDER --against CHECKOUT   Pythia's activations, here and in another checkout

On synthetic data, burnish and SAELens get the same model, as many latents as it has features, its own L0 as their
target where they take one, and 2,000 steps of 256.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import sae_lens
import torch
from sae_lens import synthetic

import burnish

SIZES, SEEDS = [(256, 64), (512, 128)], range(3)
ARCHITECTURES = ("topk", "batchtopk", "jumprelu", "matryoshka_batchtopk", "standard")
STEPS, BATCH, EVAL_SAMPLES = 2000, 256, 20_000
PEER_RATE = 3e-3  # SAELens finds fewer features at 1e-3 and at 1e-2, and hardly any at its default of 3e-4.


def true_model(size, seed):
    """Return it with the mean number of its features that fire."""
    model = synthetic.SyntheticModel(synthetic.SyntheticModelConfig(*size, seed=seed))
    torch.manual_seed(seed)
    return model, round(model.sample_with_features(EVAL_SAMPLES)[1].count_nonzero().item() / EVAL_SAMPLES)


def with_burnish(model, architecture, k, seed, **changes):
    settings = {"architecture": architecture, "d_sae": model.cfg.num_features, "k": k, "seed": seed, "max_steps": STEPS}
    settings |= {
        "train_batch_size_tokens": BATCH,
        "eval_tokens": BATCH,
        "save_strategy": "no",
        "logging_strategy": "no",
    }
    with tempfile.TemporaryDirectory() as folder:
        args = burnish.SAEConfig(folder, log_level="error", use_cpu=True, bf16=False, **settings | changes)
        trainer = burnish.SAETrainer(args=args, activations=torch.cat([model.sample(BATCH) for _ in range(STEPS + 1)]))
        trainer.train()
        trainer.save_model()
        return sae_lens.SAE.load_from_disk(folder)


def with_sae_lens(model, architecture, k, seed, rate):
    width = model.cfg.num_features
    settings = {
        "matryoshka_batchtopk": {"k": k, "matryoshka_widths": [width // 16, width // 4, width]},
        "jumprelu": {"l0_coefficient": 0.1},  # This is the best of five settings, and far better than target_l0.
        "standard": {},
    }.get(architecture, {"k": k})
    sae_class, config_class = sae_lens.registry.get_sae_training_class(architecture)
    torch.manual_seed(seed)
    sae = sae_class(config_class(d_in=model.cfg.hidden_dim, d_sae=width, **settings))
    synthetic.train_toy_sae(sae, model.feature_dict, model.activation_generator, STEPS * BATCH, BATCH, rate)
    with tempfile.TemporaryDirectory() as folder:
        sae.save_inference_model(folder)
        return sae_lens.SAE.load_from_disk(folder)


def f1(train, model, *arguments, **changes):
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        sae = train(model, *arguments, **changes)
        result = synthetic.eval_sae_on_synthetic_data(sae, model.feature_dict, model.activation_generator, EVAL_SAMPLES)
    return result.classification.f1_score


def on_synthetic_data(sizes=SIZES, architectures=ARCHITECTURES):
    print(f"| Features x dimensions | Architecture | burnish | Its worst seed | SAELens |\n{'| --- ' * 5}|")
    for size in sizes:
        models = [(*true_model(size, seed), seed) for seed in SEEDS]
        for name in architectures:
            ours = [f1(with_burnish, model, name, k, seed) for model, k, seed in models]
            peers = [f1(with_sae_lens, model, name, k, seed, PEER_RATE) for model, k, seed in models]
            cells = " | ".join(f"{value:.2f}" for value in (fmean(ours), min(ours), fmean(peers)))
            print(f"| {size[0]:,} x {size[1]} | `{name}` | {cells} |", flush=True)


def on_pythia(data, against):
    def run(checkout, command):
        env = os.environ | {"PYTHONPATH": str(Path(checkout, "src"))}
        subprocess.run([sys.executable, "-m", "burnish", *command.split()], env=env, check=True, capture_output=True)

    print(f"| Architecture | Checkout | L0 | Explained variance | Recovered loss | Dead |\n{'| --- ' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        lines = (data / "wikitext2_test.txt").read_text(encoding="utf-8").splitlines(keepends=True)
        Path(folder, "test.txt").write_text("".join(lines[:200]), encoding="utf-8")
        model = "--model_name_or_path EleutherAI/pythia-70m --hook_name blocks.3.hook_resid_post --use_cpu --bf16 false"
        run(against, f"cache-activations {model} --dataset_name {data}/wikitext2_valid.txt --output_dir {folder}/cache")
        flags = f"{model} --cached_activations_path {folder}/cache --eval_dataset_name {folder}/test.txt --d_sae 4096"
        flags += f" --max_steps 300 --train_batch_size_tokens 1024 --output_dir {folder}/sae --overwrite_output_dir"
        for name in ARCHITECTURES:
            for label, checkout in (("this", Path(__file__).parents[1]), ("the other", against)):
                run(checkout, f"sae {flags} --architecture {name} --save_strategy no")
                logs = map(json.loads, Path(folder, "sae", "metrics.jsonl").read_text(encoding="utf-8").splitlines())
                last = {
                    key.removeprefix("eval_"): value for log in logs for key, value in log.items() if "eval_" in key
                }
                cells = "{l0:.1f} | {explained_variance:.3f} | {ce_loss_score:.3f} | {dead_latents:,}".format(**last)
                print(f"| `{name}` | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="The folder of wikitext2_valid.txt and wikitext2_test.txt.")
    parser.add_argument("--against", type=Path, help="Another checkout of burnish.")
    flags = parser.parse_args()
    on_pythia(flags.data, flags.against) if flags.data else on_synthetic_data()
