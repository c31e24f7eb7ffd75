"""What single model types need beyond the rules of `tiny_config`, to run in eager PyTorch.

Most entries fill in a field that has no usable default, or keep two sizes in step.
"""

from typing import Any

import torch

from bench.architectures.cases import Case
from bench.architectures.tiny_config import BOS, IMAGE_SIDE

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_GEMMA3N = {"num_kv_shared_layers": 0}
_GEMMA4 = {"global_head_dim": 16}
_QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_TEXT_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}

# A key is a model type, or several with spaces between them. Two settings are not a config's own:
# `stages` is how many stages a vision model keeps, and `layers` is the least number of layers.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"layers": 2, "attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _TEXT_ROPE}},
    "cvt": {"depth": [1, 2], "cls_token": [False, True]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2 dots1": _EXPERTS,
    "efficientnet": {"hidden_dim": 320, "image_size": 64},
    "encoder-decoder": {
        "encoder": {"model_type": "bert"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
    },
    "esm": {"vocab_size": 50},
    "funnel": {"block_sizes": [1, 1]},
    "gemma3n": {"text_config": _GEMMA3N, "vision_config": {"architecture": "test_resnet"}},
    "gemma3n_text": _GEMMA3N,
    "gemma4 gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_text gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 16],
        "stage_mid_channels": [8, 8],
        "stage_out_channels": [16, 32],
        "stage_light_block": [False, True],
        "stage_numb_of_layers": [2, 2],
    },
    "hiera": {
        "num_query_pool": 1,
        "masked_unit_size": [4, 4],
        "masked_unit_attention": [True, False],
    },
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 2, "L_cycles": 1},
    "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 8},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "visual_embed": False},
    "levit": {"stages": 3, "patch_size": 16, "image_size": 64},
    "lfm2_moe": {"layers": 2, "layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 8},
    "mobilenet_v1": {"image_size": 64},
    "mobilenet_v2": {"image_size": 64, "finegrained_output": False},
    "mobilevit": {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8, 8, 16, 16, 16, 16, 32]},
    "mobilevitv2": {"image_size": 64, "n_attn_blocks": [1, 1, 1]},
    "mpnet": {"relative_attention_num_buckets": 32},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"num_latents": 4, "image_size": 8},
    "pvt": {"sequence_reduction_ratios": [2, 1]},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "recurrent_gemma": {"layers": 2, "block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 16},
    "rwkv": {"layers": 2},
    "textnet": {
        "stem_out_channels": 8,
        "hidden_sizes": [8, 8, 16, 16, 32],
        "conv_layer_kernel_sizes": [[[3, 3]], [[1, 3]], [[3, 1]], [[3, 3]]],
        "conv_layer_strides": [[1], [2], [1], [2]],
    },
    "timm_wrapper": {"architecture": "test_resnet"},
    "vibevoice_asr": {
        "acoustic_tokenizer_encoder_config": {"stages": 7, "depths": [1] * 7, "num_filters": 1},
        "semantic_tokenizer_encoder_config": {"stages": 7, "depths": [1] * 7, "num_filters": 1},
    },
    "xlstm": {"hidden_size": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def extra_settings(case: Case) -> dict[str, Any]:
    return next((x for names, x in _SETTINGS.items() if case.model_type in names.split()), {})


def with_extra_inputs(case: Case, row: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turns a usual row of the task into one that the model type takes."""
    match case.model_type:
        case "fsmt":
            start = torch.tensor([BOS])
            return row | {"decoder_input_ids": torch.cat([start, row["labels"][:-1]])}
        case "git":
            return row | {"pixel_values": torch.randn(3, IMAGE_SIDE, IMAGE_SIDE)}
        case "siglip2":
            return row | {
                "pixel_values": torch.randn(6, 3 * 8 * 8),
                "pixel_attention_mask": torch.ones(6, dtype=torch.int64),
                "spatial_shapes": torch.tensor([2, 3]),
            }
    return row
