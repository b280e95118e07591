"""Models with random weights in real models' shapes, their tokenizer and their rows, made with no network."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from itertools import count, islice, product
from string import ascii_lowercase

from worker import current_device

_PAD, _EOS = "<pad>", "<|endoftext|>"
_FIRST_WORD = 2 + 256  # The ids before it are those two tokens and the bytes.


@dataclass(frozen=True)
class Shape:
    name: str
    family: str  # "Qwen2" or "Llama"
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    is_tied: bool

    def write(self, folder):
        """Write the model in bf16, unless it is there. The weights are drawn on the device, which is quick."""
        if folder.exists():
            return
        import torch
        from safetensors.torch import save_file

        staging, files = folder.with_name(f"{folder.name}.unfinished"), {}
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        torch.manual_seed(0)
        for index, sizes in enumerate(self._shards()):
            weights = {}
            for name, size in sizes.items():
                mean, files[name] = float("norm" in name), f"model-{index:05}.safetensors"
                weights[name] = torch.normal(mean, 0.02, size, device=current_device()).bfloat16().cpu()
            save_file(weights, staging / files[name], {"format": "pt"})
        index = {"metadata": {}, "weight_map": files}
        for name, content in {"model.safetensors.index": index, "config": self.config, **self._tokenizer()}.items():
            (staging / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
        staging.rename(folder)

    @property
    def config(self):
        return {
            "architectures": [f"{self.family}ForCausalLM"],
            "model_type": self.family.lower(),
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": 32_768,
            "bos_token_id": None,
            "eos_token_id": 1,
        }

    def text(self, tokens, rng):
        """A text of this many random tokens."""
        return "".join(f" {word}" for word in rng.choices(_words(self.vocabulary), k=tokens))

    def operations(self, tokens, attended, scored, backward=None):
        """The floating-point operations of a pass, given how many keys its tokens attend to and how many are scored.

        `backward` is "full", "frozen" for a pass that trains only an adapter, or None for a forward pass alone.
        """
        in_layer = sum(outputs * inputs for outputs, inputs in self._projections().values())
        products = 2 * (tokens * self.layers * in_layer + scored * self.vocabulary * self.width)
        attention = 4 * attended * self.layers * self.width
        return products * {None: 1, "frozen": 2, "full": 3}[backward] + attention * (3 if backward else 1)

    def _projections(self):
        width, keys, inner = self.width, self.width // self.heads * self.key_heads, self.inner
        attention = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        parts = {"self_attn": attention, "mlp": mlp}
        return {f"{part}.{name}_proj": size for part, sizes in parts.items() for name, size in sizes.items()}

    def _shards(self):
        table, norm = (self.vocabulary, self.width), (self.width,)
        yield {"model.embed_tokens.weight": table, "model.norm.weight": norm}
        if not self.is_tied:
            yield {"lm_head.weight": table}
        layer = {f"{name}.weight": size for name, size in self._projections().items()}
        layer |= {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
        if self.family == "Qwen2":
            layer |= {f"self_attn.{name}_proj.bias": layer[f"self_attn.{name}_proj.weight"][:1] for name in "qkv"}
        for index in range(self.layers):
            yield {f"model.layers.{index}.{name}": size for name, size in layer.items()}

    def _tokenizer(self):
        """Its files by name. transformers reads any Qwen2 tokenizer as a byte-level BPE, so this is one."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        merges = [(f"Ġ{word[:-1]}", word[-1]) for word in _words(self.vocabulary)]  # Ġ stands for a space.
        tokens = [_PAD, _EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([_PAD, _EOS])
        config = {"tokenizer_class": "TokenizersBackend", "pad_token": _PAD, "eos_token": _EOS}
        return {"tokenizer": json.loads(tokenizer.to_str()), "tokenizer_config": config}


@cache
def _words(vocabulary):
    """Each is one token after a space, so rows have exactly the lengths that are asked for."""
    words = ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    return list(islice(words, vocabulary - _FIRST_WORD))


QWEN_SMALL = Shape("Qwen2.5-0.5B", "Qwen2", 151_936, 896, 4864, 24, 14, 2, is_tied=True)
QWEN = Shape("Qwen2.5-1.5B", "Qwen2", 151_936, 1536, 8960, 28, 12, 2, is_tied=True)
LLAMA = Shape("Llama-3.1-8B", "Llama", 128_256, 4096, 14_336, 32, 32, 8, is_tied=False)
