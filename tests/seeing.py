"""Tiny random vision-language models, their processors, rows with images, and the plain computation on them."""

from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from burnish.models.vision import media_token_ids

import plain
import steps
import tiny

ARCHITECTURES = ("llava_next", "idefics3", "qwen2_5_vl")
TODAYS = ("qwen3_vl", "qwen3_5", "gemma3", "gemma4")
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
_ADDED = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE, VIDEO = 262, 263
_TEXT = tiny._SHAPE | tiny._GROUPED
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_GRID = [[16, 32], [32, 16]]
_CONFIGS = {
    "llava_next": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "image_grid_pinpoints": _GRID,
        "image_token_index": IMAGE,
    },
    "idefics3": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER, "image_token_id": IMAGE},
    "qwen2_5_vl": {
        "text_config": _TEXT
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}},
        "vision_config": {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
        | {"out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1], "initializer_range": 0.15},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
    },
}
_QWEN3 = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
_QWEN3 |= {"num_position_embeddings": 16, "initializer_range": 0.15}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_GEMMA = _TEXT | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_CONFIGS |= {
    "qwen3_vl": _IDS
    | {"text_config": _TEXT | {"head_dim": 8, "rope_parameters": _AXES}}
    | {"vision_config": _QWEN3 | {"deepstack_visual_indexes": [0, 1]}},
    "qwen3_5": _IDS
    | {"text_config": _TEXT | tiny.TODAYS["delta"][1] | {"head_dim": 8, "rope_parameters": _AXES}}
    | {"vision_config": _QWEN3},
    "gemma3": {
        "text_config": _GEMMA | {"query_pre_attn_scalar": 8},
        "vision_config": _TOWER | {"vision_use_head": False},
    }
    | {"mm_tokens_per_image": 4, "image_token_index": VIDEO},
    "gemma4": _IDS
    | {"audio_token_id": 270}
    | {
        "text_config": _GEMMA
        | {"global_head_dim": 8, "use_bidirectional_attention": "vision"}
        | {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4}
    }
    | {
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "pooling_kernel_size": 2}
    },
}


def model(architecture, seed=0):
    torch.manual_seed(seed)
    built = AutoModelForImageTextToText.from_config(AutoConfig.for_model(architecture, **_CONFIGS[architecture]))
    if architecture == "gemma3":  # It starts at 0.
        built.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.15)
    return built


class QwenProcessor(transformers.Qwen2_5_VLProcessor):
    """Without the video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


class Gemma4Processor(transformers.Gemma4Processor):
    """Without those for audio and video."""

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.boi_token, self.eoi_token = _ADDED[0], *_ADDED[2:4]
        self.image_token_id, self.image_seq_length = IMAGE, 70
        self.audio_token, self.audio_token_id, self.boa_token, self.eoa_token = "<audio>", 270, "<", ">"
        self.video_token, self.video_token_id = _ADDED[1], VIDEO
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def processor(architecture):
    tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens(_ADDED, special_tokens=True)
    if architecture == "llava_next":
        sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}, "image_grid_pinpoints": _GRID}
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        images = transformers.LlavaNextImageProcessorPil(**sizes)
        return transformers.LlavaNextProcessor(images, tokenizer, chat_template=TEMPLATE, **options)
    if architecture == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    if architecture == "gemma3":  # Its placeholder begins an image, and another token stands for the patches.
        tokenizer.boi_token, tokenizer.image_token, tokenizer.eoi_token = _ADDED[:3]
        tokenizer.boi_token_id, tokenizer.image_token_id = IMAGE, VIDEO
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=4)
    if architecture == "gemma4":
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
        return Gemma4Processor(images, tokenizer, TEMPLATE)
    tokenizer.image_token, tokenizer.video_token = _ADDED[:2]
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    return QwenProcessor(images, tokenizer, TEMPLATE)


_processor = cache(processor)


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def completion_rows(count=8):
    """With no image, one and two. Some have the same text and differ only in their image."""
    rows = []
    for index, row in enumerate(tiny.completion_rows(count)):
        images = [picture(index * 2 + slot, ((24, 16), (16, 40))[slot]) for slot in range(index % 3)]
        prompt = "".join(f"<image>{slot}:" for slot in range(len(images))) + "see" * (index % 2 + 1) + ":"
        rows.append({"prompt": prompt, "completion": row["completion"][:12], "images": images})
    return rows


def preference_rows(count=8):
    return [
        {"prompt": row["prompt"], "images": row["images"], "chosen": row["completion"], "rejected": f"x{index}"}
        for index, row in enumerate(completion_rows(count))
    ]


def inputs(architecture, row):
    return _processor(architecture)(
        text=[row["prompt"]], images=[row["images"]] if row["images"] else None, return_tensors="pt"
    )


def distribution(model, architecture, row, answer, banned=()):
    """Through the model's own forward pass: log-probabilities over the vocabulary at each token of the answer."""
    batch = dict(inputs(architecture, row))
    start = batch["input_ids"].shape[1]
    batch["input_ids"] = ids = torch.cat([batch["input_ids"], torch.tensor([answer])], dim=1)
    batch["attention_mask"] = torch.ones_like(ids)
    for name in batch.keys() & {"mm_token_type_ids", "token_type_ids"}:
        batch[name] = (ids == model.config.image_token_id).long()
    logits = model(**batch, use_cache=False).logits[0, start - 1 : -1]
    return logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -1e9).log_softmax(1)


def logprobs(model, architecture, rows, column):
    answers = [tiny.tokenizer().encode(row[column] + "<eos>") for row in rows]
    pairs = zip(rows, answers, strict=True)
    return [distribution(model, architecture, row, ids)[range(len(ids)), ids] for row, ids in pairs]


def trainer(name, architecture, model, folder, rows, settings, **arguments):
    return steps.make(name, model, folder, rows, settings, processing_class=processor(architecture), **arguments)


def sft(architecture, folder, switch):
    policy, rows = model(architecture), completion_rows()
    copy = plain.copy_of(policy)
    loss = -torch.cat(logprobs(copy, architecture, rows, "completion")).mean()
    return trainer("SFT", architecture, policy, folder, rows, switch), copy, loss


def dpo(architecture, folder, switch):
    policy, rows = model(architecture), preference_rows()
    before = plain.copy_of(policy)
    made = trainer("DPO", architecture, policy, folder, rows, switch)
    copy, reference = steps.drift(policy, before)

    def sums(model, column):
        return torch.stack([logps.double().sum() for logps in logprobs(model, architecture, rows, column)])

    chosen, rejected = (sums(copy, column) - sums(reference, column) for column in ("chosen", "rejected"))
    return made, copy, -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def sampled(name, architecture, folder, switch):
    """One step on fixed samples, whose loss is written out here for its simplest settings."""
    size = {"GRPO": 4, "RLOO": 4, "OnlineDPO": 2, "Distillation": 1}[name]
    policy, rows = model(architecture), [row | {"row": at} for at, row in enumerate(completion_rows()[1:5])]
    rewards = torch.arange(4.0 * size).view(4, size).cos()
    copy, teacher = plain.copy_of(policy), model(architecture, seed=1)
    plain_teacher = plain.copy_of(teacher).requires_grad_(False)
    settings = {"shuffle_dataset": False, "max_completion_length": steps.LIMIT, "temperature": 1.0}
    settings |= {"num_generations": 4, "batch_size": 16, "beta": 0.0} if size == 4 else {"batch_size": 4}
    extra = (
        {"teacher_model": teacher} if size == 1 else {"reward_funcs": lambda row, **_: rewards[row[::size]].flatten()}
    )
    sampler = steps.FixedSampler([{"prompt": "a"}] * 4, size)
    made = trainer(name, architecture, policy, folder, rows, settings | switch, sampler=sampler, **extra)
    answers = [
        (row, completion.ids.tolist()) for row, group in zip(rows, sampler.samples, strict=True) for completion in group
    ]
    banned = tuple(media_token_ids(copy))
    full = [distribution(copy, architecture, *pair, banned) for pair in answers]
    tokens = sum(map(len, full))
    if name == "Distillation":
        taught = torch.cat([distribution(plain_teacher, architecture, *pair, banned) for pair in answers])
        return made, copy, (torch.cat(full).exp() * (torch.cat(full) - taught)).sum() / tokens
    chosen = [logps[range(len(ids)), ids] for logps, (_, ids) in zip(full, answers, strict=True)]
    ratios = [logps - logps.detach() for logps in chosen]
    sums, centred = (
        torch.stack([ratio.sum() for ratio in ratios]).view(4, size),
        rewards - rewards.mean(1, keepdim=True),
    )
    if name == "OnlineDPO":
        return made, copy, -torch.nn.functional.logsigmoid(0.1 * (sums * centred.sign()).sum(1)).mean()
    if name == "RLOO":
        return made, copy, -(sums.exp() * centred * 4 / 3).mean()
    advantages = (centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    return (
        made,
        copy,
        -sum(ratio.exp().sum() * advantage for ratio, advantage in zip(ratios, advantages, strict=True)) / tokens,
    )
