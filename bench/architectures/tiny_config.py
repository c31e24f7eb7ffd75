"""Shrinks the default config of a model type, by rules over the names of its fields.

The rules keep what makes an architecture differ from others: every kind of layer, grouped queries,
experts, and windows that are shorter than the rows. All randomness in training is turned off.
"""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 50
WIDTH = 32
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
IMAGE_SIDE = 32
PAD, BOS, EOS = 0, 1, 2

_LAYER_COUNT = (
    r"(.*_)?(num_hidden_layers|(en|de)coder_layers)|n_layers?|num_layers(_per_stack)?|depth|"
    r"num_(blocks|global_layers|self_attends_per_block)"
)
# These fields make some layers differ from the others, and these values give two layers two kinds.
_ALTERNATION = {
    r"first_k_dense_replace|num_dense_layers|.*_layer_offset|moe_layer_start_index": 1,
    r".*_layer_period|global_attn_every_n_layers|sliding_window_pattern|no_rope_layer_interval": 2,
    r"(en|de)coder_sparse_step": 2,
}
# The first pattern that matches a field's whole name gives the most that the field may be.
_SIZES = {
    r".*vocab(_size)?(_per_layer_input|_base)?|codebook_size|num_hash_buckets": VOCABULARY,
    r"max_.*(position_embeddings|_positions|seq_len)|n_positions|n_ctx|context_length": 64,
    r"(original_max|t2u_max|num)_position_embeddings|max_xpath_.*_embeddings": 64,
    r"sliding_window(_size)?|(attention_|keep_)window(_size)?|local_attention|window_size": 6,
    r"(mamba_|attention_)?chunk_size|local_radius|(global_)?block_size|.*_chunk_length": 4,
    r"num_global_tokens|index_topk|index_block_size": 4,
    r"index_topk_blocks": 2,
    r"(relative_attention_num|position_bias_num|num)_buckets|rel(_2d)?_pos_bins": 8,
    r"(relative(_attention)?|position_bias)_max_distance|rel_extent": 16,
    # Experts
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num": 2,
    r"n_group|num_expert_group|o_groups|n_groups": 2,
    r"topk_group": 1,
    r"(moe|shared)_.*intermediate_size|moe_intermediate_size|expert_ffn_hidden_size": 16,
    # State spaces, whose inner width is twice the model's
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(ssm_)?state_size|mamba_d_state|.*(dt|time_step)_rank": 4,
    r".*_rank|hc_lowrank": 8,
    # Attention
    r"(.*_)?(key_value|kv|key|kv_n)_heads|num_query_groups": HEADS // 2,
    r"(.*_)?heads|n_head": HEADS,
    r"(.*_)?(head_dim|head_size|d_head)|d_kv|dim_head|kv_channels": HEAD_WIDTH,
    r"query_pre_attn_scalar": HEAD_WIDTH,
    r"rotary_dim": HEAD_WIDTH // 2,
    r"hidden_size_per_layer_input": 8,
    # Widths
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|[dn]_inner": 48,
    r"feed_forward_size|mlp_dim|hidden_dim": 48,
    r".*(hidden_size|embed_dim|embedding_size|embedding_dim|output_dim|input_dim)": WIDTH,
    r"d_model|n_embd|dim|emb_dim|d_latents|lru_width|hidden_size_global": WIDTH,
    r".*(proj_dim|projection_dim|mid_dim|emb_size|proj_size|output_size|bottleneck_size)": WIDTH,
    r".*(base|output|conv|out|initial|expand)_channels?|num_filters|class_expand": WIDTH,
    r"image_size": IMAGE_SIDE,
    r"patch_size": 8,
}
_MULTIPLIERS = r"(width|depth)_(multiplier|coefficient)"
_RANDOM = r".*(dropout|pdrop|layerdrop|jitter|drop_.*rate|mask_(time|feature)_prob).*"
_LAYER_INDICES = r".*(_layer_ids|_idxs|_indexes|_layer_indices)|(moe|cross_attention)_layers"


def tiny_config(config_class: Any, settings: Mapping[str, Any], least_layers: int) -> Any:
    """Returns a tiny config. `settings` override the rules, and a mapping reaches a nested one."""
    # A composite model with no defaults is told the types of its parts, which are built first.
    parts = {
        name: tiny_config(CONFIG_MAPPING[part["model_type"]], part, least_layers).to_dict()
        for name, part in settings.items()
        if isinstance(part, dict) and "model_type" in part
    }
    default = config_class(**copy.deepcopy(parts))
    return _shrunk(default, {**settings, **parts}, least_layers)


def _shrunk(default: Any, settings: Mapping[str, Any], least_layers: int) -> Any:
    settings = dict(settings)
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    # A config may store a field under another name.
    stored = {name: default.attribute_map.get(name, name) for name in declared}
    values = {name: vars(default).get(stored[name]) for name in declared}
    changed: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            changed[name] = _shrunk(value, settings.pop(name, {}), least_layers)
        elif re.fullmatch(_RANDOM, name) and not isinstance(value, bool | None):
            changed[name] = [0.0] * len(value) if isinstance(value, list | tuple) else value * 0
        elif (token := _token_id(name, value)) is not None:
            changed[name] = token
        elif re.fullmatch(_MULTIPLIERS, name) and isinstance(value, float):
            changed[name] = 0.25
        elif name == "image_size" and isinstance(value, list | tuple):
            changed[name] = [IMAGE_SIDE] * len(value)
        # A field that defaults to None is derived from the others, and so shrinks with them.
        elif type(value) is int and declared[name] is not None:
            changed[name] = min(value, _first_match(_SIZES, name) or value)
    if "num_key_value_heads" in changed and (
        values["num_key_value_heads"] == values.get("num_attention_heads")
    ):
        changed["num_key_value_heads"] = changed["num_attention_heads"]
    if default.is_encoder_decoder:
        changed |= {"decoder_start_token_id": BOS, "pad_token_id": PAD}
    stages = settings.pop("stages", 2)
    least_layers = max(least_layers, settings.pop("layers", 1))
    if isinstance(depths := values.get("depths", values.get("depth")), list | tuple):
        changed |= _fewer_stages(values | changed, len(depths), stages, least_layers)
    else:
        changed |= _fewer_layers(values | changed, least_layers)
    return type(default)(**changed | settings)


def _first_match(table: Mapping[str, int], name: str) -> int | None:
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def _token_id(name: str, value: object) -> int | None:
    """Returns the id of a special token. Rows hold none of these by chance."""
    usual = {"pad": PAD, "bos": BOS, "cls": BOS, "decoder_start": BOS, "eos": EOS, "sep": EOS}
    if match := re.fullmatch(r"(.*)_(token_id|token_index|pad_id)|(pad|bos|eos)_index", name):
        return usual.get(match[1] or match[3], None if value is None else VOCABULARY - 1)
    return None


def _fewer_layers(values: Mapping[str, Any], least: int) -> dict[str, Any]:
    """Keeps the first layer, and as few others as show every kind of layer that the model has."""
    counts = [x for x in values if re.fullmatch(_LAYER_COUNT, x) and type(values[x]) is int]
    layers = values.get("num_hidden_layers") or max((values[name] for name in counts), default=0)
    lists = {name: x for name, x in values.items() if isinstance(x, list | tuple)}
    indices = {name: x for name, x in lists.items() if re.fullmatch(_LAYER_INDICES, name)}
    by_layer = {name: x for name, x in lists.items() if len(x) == layers and name not in indices}
    kinds = [
        {(name, str(x[layer])) for name, x in by_layer.items()}
        | {(name, str(layer in x)) for name, x in indices.items()}
        for layer in range(layers)
    ]
    changed: dict[str, Any] = {}
    for name, value in values.items():
        if type(value) is int and (most := _first_match(_ALTERNATION, name)):
            changed[name] = min(value, most)
            least = max(least, 2) if changed[name] == most else least
    kept = [0] if layers else []
    while missing := set().union(*kinds) - set().union(*(kinds[layer] for layer in kept)):
        kept.append(max(range(layers), key=lambda layer: len(kinds[layer] & missing)))
    kept += [layer for layer in range(layers) if layer not in kept][: max(0, least - len(kept))]
    kept.sort()
    changed |= {name: min(values[name], len(kept)) for name in counts}
    changed |= {name: [x[layer] for layer in kept] for name, x in by_layer.items()}
    for name, x in indices.items():
        changed[name] = [position for position, layer in enumerate(kept) if layer in x]
    for name in by_layer:
        if most := _first_match(_SIZES, name.removesuffix("_per_layer")):
            changed[name] = [min(size, most) for size in changed[name]]
    return changed


def _fewer_stages(values: Mapping[str, Any], before: int, after: int, least: int) -> dict[str, Any]:
    """Keeps the first stages of a vision model, of which each is twice as wide as the last."""
    changed: dict[str, Any] = {
        name: list(x[:after])
        for name, x in values.items()
        if isinstance(x, list | tuple) and len(x) == before and not name.startswith("_")
    }
    # Every second layer of a stage shifts its windows.
    depth = max(least, 2 if "window_size" in values else 1)
    for name in changed:
        if re.fullmatch(r"depths?", name):
            changed[name] = [depth] * after
        elif re.fullmatch(r"hidden_sizes|embed_dims?", name):
            changed[name] = [WIDTH // 2 << stage for stage in range(after)]
        elif name.endswith("_heads"):
            changed[name] = [HEADS // 2 << stage for stage in range(after)]
    scalars = {"num_stages": after, "num_encoder_blocks": after, "window_size": 2}
    scalars |= dict.fromkeys(["embed_dim", "embedding_size"], WIDTH // 2)
    scalars |= {"num_groups": 4, "groups_width": 8}
    return changed | {name: x for name, x in scalars.items() if type(values.get(name)) is int}
