"""Reading a model's sizes, which may differ from layer to layer."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import nn
from transformers import PretrainedConfig


def layer_configs(config: PretrainedConfig) -> Sequence[PretrainedConfig]:
    """Return the configs of all layers, or one if they are alike. A config refuses to give a value that varies."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def hidden_size(config: PretrainedConfig) -> int:
    """Return the width of the residual stream. A model that is made of several stacks has none of its own."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return getattr(config, "hidden_size", 0) or max(getattr(part, "hidden_size", 0) for part in parts)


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
        widths = [cls._of_layer(configs[index % len(configs)], widest[index]) for index in range(count)]
        for index, layer in enumerate(layers):  # In a hybrid, most layers have no keys to cache.
            if not any("Attention" in type(part).__name__ or hasattr(part, "is_causal") for part in layer.modules()):
                widths[index] = widths[index]._replace(keys=0)
        return widths

    @classmethod
    def _of_layer(cls, config: PretrainedConfig, widest_input: int) -> Self:
        def size(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((max(value) if isinstance(value, list) else value for value in values if value), 0)

        heads = size("num_attention_heads") or 1
        head_dim = size("head_dim") or hidden_size(config) // heads
        inner = size("moe_intermediate_size", "intermediate_size") or 4 * hidden_size(config)
        inner *= size("num_experts_per_tok", "top_k_experts") or 1
        return cls(heads * head_dim, (size("num_key_value_heads") or heads) * head_dim, max(inner, widest_input))
