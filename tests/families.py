"""A tiny random model of any architecture in transformers, made by shrinking its default config.

Windows, chunks and the like shrink too, to more tokens than a probe has and fewer than the tests' rows.
"""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tiny

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Their own auto class cannot build these from a config, or it needs timm. Their text models are among the others.
UNBUILDABLE = ("gemma3n", "gemma4_assistant", "musicgen", "musicgen_melody")
LAYERS = 4
_SIZES = {  # The first pattern that matches a field gives its value.
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r"max_(target_)?positions?(_embeddings)?|n_positions|n_ctx|max_seq_len|context_length|model_max_length": 256,
    r"(sliding_|attention_|local_attention_|keep_)?window(_size|_len)?|attention_chunk_size|floor_scale": 24,
    r"index_topk|indexer_budget|rel_extent|log_scaling_n_floor": 24,
    r"(mamba_)?chunk_size": 16,
    r"(.*_)?(hidden_|en|de|coder_)*layers|n_layer|depth|num_blocks": LAYERS,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width|out_hidden_size": 32,
    r"attention_hidden_size|hidden_size_global|adapter_(in|out)_dim|adapter_input_size|(in|out)put_embedding_size": 32,
    r"mamba_d_ssm": 64,
    r"(linear_num_key|.*key_value|num_kv|n_kv)_heads|num_query_groups|(mamba_n_|n_|mamba_n)groups": 2,
    r"mamba_(n|num)_heads": 8,
    r"index(er)?_n_heads": 32,  # With few, scores of 0 would tie in the choice of keys.
    r"(.*_)?(n_head|heads)": 4,
    r"qk_head_dim": 16,
    r"(.*_)?head_?dim|(mamba_)?d_head|dim_head|kv_channels|query_pre_attn_scalar|rotary_dim|attention_head_size": 8,
    r".*state_size|mamba_d_state|.*_(low)?rank|d_rel|hidden_size_per_layer_input": 8,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|(d|dim)_?ff|d_inner|mlp_dim|feed_forward_size": 48,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|experts_per_token": 2,
    r"(.*_)?(local_|routed_|num_)experts|zero_expert_num": 4,
    r"(n|num|num_expert)_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_INDEXER = {"indexer_kv_heads": 1, "indexer_n_heads": 32, "indexer_head_dim": 8, "indexer_budget": 24}
_INDEXER |= {"indexer_compress_ratio": 4}
_DOTS = {"per_layer_config": {}, "head_dim": 16}
CHANGES = {
    "blt": {"encoder_hash_byte_group_vocab": 64, "global_config": {"hidden_size": 32}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2, "num_hidden_layers": 8}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 16], "attn_layers": ["local"] * 4},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_layers": [1], "head_dim": 16, "index_head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dots3_note_text": _DOTS,
    "dots3_note": {"text_config": _DOTS},
    "doge": {"keep_window_size": 256},  # Equal tokens would tie in its choice of keys.
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "n_mamba_heads": 8, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{f"{name}_text": _INDEXER for name in ("qwen4", "qwen4_exp", "qwen4_moe")},
    **{name: {"text_config": _INDEXER} for name in ("qwen4", "qwen4_exp", "qwen4_moe")},
}


def _shrink(config):
    """Return the config's fields, made small."""
    fields, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    fields.pop("per_layer_config", None)
    for name, value in fields.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(getattr(config, name, None) if isinstance(value, dict) else None, PretrainedConfig):
            fields[name] = _shrink(getattr(config, name))
        elif isinstance(value, list | tuple) and len(value) == layers:  # Every kind of layer stays.
            kinds = (
                [size]
                if size and type(value[0]) is int and "layers" not in name
                else list({repr(kind): kind for kind in value}.values())
            )
            fields[name] = (kinds * LAYERS)[:LAYERS]
        elif type(value) is int and value > 0 and size is not None:
            fields[name] = min(value, size) if "layers" in name or "groups" in name else size
        elif isinstance(value, float) and re.search("drop|jitter", name):
            fields[name] = 0.0
    if "kv_lora_rank" in fields:  # Latent attention has as many key heads as query heads.
        fields |= {name: 4 for name in fields if name.endswith("key_value_heads")}
    fields |= {name: token for name, token in _IDS.items() if name in fields}
    return fields | {name: 0.15 for name in ("initializer_range", "init_std") if fields.get(name)}


def _changed(fields, changes):
    merged = {
        key: _changed(fields[key], new) for key, new in changes.items() if key.endswith("_config") and fields.get(key)
    }
    return fields | changes | merged


def config(name, **changes):
    default = AutoConfig.for_model(name)
    fields = _shrink(default) | {"is_decoder": True} if hasattr(default, "is_decoder") else _shrink(default)
    return type(default).from_dict(_changed(_changed(fields, CHANGES.get(name, {})), changes))


def model(name, seed=0, auto=AutoModelForCausalLM, **changes):
    shrunk = config(name, **changes)
    with torch.device("meta"):
        assert auto.from_config(shrunk).num_parameters() < 20_000_000, "The model is not tiny."
    torch.manual_seed(seed)
    built = auto.from_config(shrunk, dtype=torch.float32)
    for weight in built.parameters():  # A weight that starts at 0 would hide what is behind it.
        if not weight.any():
            weight.data.normal_(std=0.1)
    return built
