"""Saved models for the commands that come after training, and a way to decide what one says."""

import io
import re

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.rollout.sequence import SequenceState

import tiny

_TURN = "{% for m in messages %}<start>{{ m.role }}\n{% if m.thinking %}REASONING{% endif %}CONTENT<end>{% endfor %}"
HIDDEN_REASONING = {  # how a template writes the reasoning and an answer, between special tokens
    "channels": ("<|channel|>analysis<|message|>%s<|end|><start>assistant\n", "<|channel|>final<|message|>%s"),
    "thoughts": ("<|channel>thought%s<channel|>", "%s"),
    "brackets": ("[THINK]%s[/THINK]", "%s"),
}


def adapter(base, folder, config=None, auto=AutoModelForCausalLM, **options):
    """As peft saves one: with no tokenizer. Its weights are not zero."""
    model = auto.from_pretrained(base, **options)
    torch.manual_seed(0)
    config = config or peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model, config)
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return str(folder)


def opened(folder):
    """With peft and transformers alone, in fp32."""
    try:
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    except ValueError:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(opened(base), folder).eval()


def greedy(model, ids, count, stops=(2, 4)):
    ids, start = list(ids), len(ids)
    while len(ids) < start + count and (len(ids) == start or ids[-1] not in stops):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[start:]


def make_it_say(monkeypatch, folder, *turns):
    """The turns are sampled one after the other, whatever the weights. Return the list of their prompts' ids."""
    tokenizer, record, prompts, tokens = AutoTokenizer.from_pretrained(folder), SequenceState.record, [], []
    remaining = iter(turns)

    def forced(sequence, drawn, params):
        if len(sequence.tokens) == len(sequence.request.prompt):
            prompts.append(list(sequence.tokens))
            turn = next(remaining)
            tokens[:] = tokenizer.encode(turn + "<end>") if isinstance(turn, str) else turn
        record(sequence, [tokens.pop(0), *drawn[1:]], params)

    monkeypatch.setattr(SequenceState, "record", forced)
    return prompts


def reasoner(name, folder, monkeypatch):
    """Return a model that thinks "Ponder" and answers "Cold", and the list of its prompts' ids."""
    reasoning, content = HIDDEN_REASONING[name]
    answer = "{% if m.role == 'assistant' %}" + content % "{{ m.content }}" + "{% else %}{{ m.content }}{% endif %}"
    template = _TURN.replace("REASONING", reasoning % "{{ m.thinking }}").replace("CONTENT", answer)
    tokenizer = tiny.tokenizer(template + "{% if add_generation_prompt %}<start>assistant\n{% endif %}")
    tokenizer.add_tokens(re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?THINK\]", reasoning + content), special_tokens=True)
    tokenizer.save_pretrained(folder := tiny.save(folder))
    return folder, make_it_say(monkeypatch, folder, *[reasoning % "Ponder" + content % "Cold"] * 2)


def pipe_in(monkeypatch, content):
    content = content if isinstance(content, bytes) else content.encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8"))
