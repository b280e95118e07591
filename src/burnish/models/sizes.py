"""Reading a model's sizes, which may differ from layer to layer."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import nn
from transformers import PretrainedConfig


def layer_configs(config: PretrainedConfig) -> Sequence[PretrainedConfig]:
    """Return the configs of all layers, or one if they are alike. A config refuses to give a value that varies."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


class LayerWidths(NamedTuple):
    """How many values a decoder layer computes for one token."""

    queries: int
    keys: int
    inner: int  # in the MLP, or in the experts that the token is routed to

    @classmethod
    def of(cls, config: PretrainedConfig, layers: Sequence[nn.Module]) -> list[Self]:
        """Return the widths of every layer."""
        count, configs = len(layers) or config.num_hidden_layers, layer_configs(config)
        # Not every wider MLP shows in the config, but its last linear layer shows it.
        widest = [max(getattr(p, "in_features", 0) or 0 for p in layer.modules()) for layer in layers] or [0] * count
        return [cls._of_layer(configs[index % len(configs)], widest[index]) for index in range(count)]

    @classmethod
    def _of_layer(cls, config: PretrainedConfig, widest_input: int) -> Self:
        def size(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((max(value) if isinstance(value, list) else value for value in values if value), 0)

        heads = size("num_attention_heads") or 1
        head_dim = size("head_dim") or config.hidden_size // heads
        inner = size("moe_intermediate_size", "intermediate_size") or 4 * config.hidden_size
        inner *= size("num_experts_per_tok", "top_k_experts") or 1
        return cls(heads * head_dim, (size("num_key_value_heads") or heads) * head_dim, max(inner, widest_input))
