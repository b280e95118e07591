"""Tiny random models, a tokenizer and rows, all made here."""

import itertools
import random
from collections import Counter

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from burnish.data.formats import RowFormats
from burnish.data.sources import open_source

CHATML = (
    "{% if tools %}<start>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
VOCABULARY = 272
_SPECIAL = ["<pad>", "<bos>", "<eos>", "<start>", "<end>"]
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # large enough for attention and soft caps to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": ("llama", _GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        _GROUPED
        | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 9}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gpt2": ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "experts": ("mixtral", _GROUPED | {"num_local_experts": 4, "router_aux_loss_coef": 0.3}),
    "hybrid": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
}
_DELTA = {f"linear_{name}_head_dim": 8 for name in ("key", "value")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "shared_intermediate_size": 48}
_HYBRID = _GROUPED | {"layer_types": ["linear_attention", "full_attention"]}
_CHUNKS = {"no_rope_layers": [1, 0], "attention_chunk_size": 20, "floor_scale": 30, "attn_scale": 1.0, "moe_layers": []}
_DENSE = {"router_aux_loss_coef": 0.0}
TODAYS = {
    "delta": ("qwen3_5_text", _HYBRID | _DELTA | {"head_dim": 16}),
    "mamba 2": ("granitemoehybrid", _HYBRID | _MAMBA | _DENSE | {"num_local_experts": 0}),
    "sinks": (
        "gpt_oss",
        _GROUPED | {"head_dim": 8, "sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "chunks": ("llama4_text", _GROUPED | _CHUNKS | _DENSE | {"head_dim": 8, "intermediate_size_mlp": 48}),
}


def tokenizer(template=CHATML, adds_bos=False, adds_eos=False, pad="<pad>", merges=()):
    """One token a byte, and the merge of a space with a following `a`."""
    merges = [("Ġ", "a"), *merges]
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    form = "<bos> " * adds_bos + "$A" + " <eos>" * adds_eos
    core.post_processor = processors.TemplateProcessing(single=form, special_tokens=[("<bos>", 1), ("<eos>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token=pad, chat_template=template
    )


def model(architecture="llama", seed=0, auto=transformers.AutoModelForCausalLM, **changes):
    kind, shape = (ARCHITECTURES | TODAYS).get(architecture, (architecture, {}))
    torch.manual_seed(seed)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **_SHAPE | shape | changes))


def save(folder, architecture="llama", dtype=torch.float32, seed=0, **changes):
    model(architecture, seed, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def words(length, seed):
    return "".join(random.Random(seed).choices("bcdefgh ", k=length))


LENGTHS = (1, 40, 3, 17, 110, 8, 2, 25)


def completion_rows(count=8):
    """Of very different lengths, with prompts that begin alike."""
    return [
        {
            "prompt": "say " + words(2 + 3 * (index % 8), index) + ":",
            "completion": words(LENGTHS[index % 8], -index - 1),
        }
        for index in range(count)
    ]


def prompt_rows(count=8):
    return [{"prompt": row["prompt"]} for row in completion_rows(count)]


def preference_rows(count=8):
    """Some of the answers begin alike too."""
    return [
        {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": row["completion"][: index % 3] + "x" + words(LENGTHS[-index % 8] // 2, index),
        }
        for index, row in enumerate(completion_rows(count))
    ]


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def settings(folder, **changes):
    """For a quiet fp32 run on the CPU."""
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    return {"output_dir": str(folder), **quiet, **changes}


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


class At(transformers.TrainerCallback):
    """Calls `action(control)` after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **context):
        if state.global_step == self.step:
            self.action(control)


def read_rows(dataset, role, split="train"):
    """As they are written, before any layout is applied."""
    source = open_source(dataset, role, split, RowFormats(None, "text", False).names)
    rows = list(source.rows)
    assert rows and not any(row.fault for row in rows)
    return rows


def encoded(preprocessor, rows, stats):
    entries = list(preprocessor.entries(read_rows(rows, "rows"), stats, True))
    return list(preprocessor.arrange(entries, True)) if preprocessor.rearranges(True) else entries


def quick(values, *chosen):
    """Parameters of which all but the chosen ones are marked as slow."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (value not in chosen)) for value in values]


def covering(*axes, together=1, unless=lambda *case: False):
    """Every combination of the axes' values. Only enough are quick to have every `together` values in one of them."""
    cases = [case for case in itertools.product(*axes) if not unless(*case)]
    covers = [set(itertools.combinations(enumerate(map(repr, case)), together)) for case in cases]
    uses, chosen = Counter(), set()

    def merit(index):  # What is not covered yet counts most, and then what has been used least.
        return sum(not uses[part] for part in covers[index]), -sum(uses[part] for part in covers[index])

    while merit(best := max(range(len(cases)), key=merit))[0]:
        chosen.add(best)
        uses.update(covers[best])
    return [pytest.param(*case, marks=[pytest.mark.slow] * (index not in chosen)) for index, case in enumerate(cases)]
