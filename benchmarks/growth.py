"""How peak memory grows: over 200 steps of mixed lengths, and with the length of one row.

The model is random, with SmolLM2-135M's layer and two layers.
"""

import random
import subprocess
import sys
import tempfile

from worker import peak
from workloads import SMALL


def train(lengths, batch_size):
    """The peak after each step."""
    import transformers

    import burnish

    peaks = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            peaks.append(peak())

    config = transformers.AutoConfig.from_pretrained(SMALL, num_hidden_layers=2, vocab_size=4096, dtype="float32")
    rows = [{"input_ids": random.choices(range(4096), k=length)} for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        args = burnish.SFTConfig(folder, batch_size=batch_size, num_train_epochs=1, max_length=None, save_strategy="no")
        model = transformers.AutoModelForCausalLM.from_config(config)
        burnish.SFTTrainer(model, args, train_dataset=rows, callbacks=[Watch()]).train()
    return peaks


if __name__ == "__main__":
    random.seed(0)
    if len(sys.argv) == 1:
        for job in ("mixed", "4096", "8192", "16384", "32768"):
            subprocess.run([sys.executable, __file__, job], stderr=subprocess.DEVNULL, check=True)
    elif sys.argv[1] == "mixed":
        peaks = train([random.randint(10, 500) for _ in range(800)], 4)
        print("Peak after steps 25, 50, 100 and 200:", *(f"{peaks[step - 1]:.2f}" for step in (25, 50, 100, 200)), "GB")
    else:
        print(f"Peak with one row of {int(sys.argv[1]):,} tokens: {train([int(sys.argv[1])], 1)[0]:.2f} GB")
