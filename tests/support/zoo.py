"""Any architecture of transformers, shrunk from its default config, with a batch for it."""

import contextlib
import re

import torch
import transformers as T
from transformers.models.auto import modeling_auto as auto

TASKS = {
    "causal language models": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked language models": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "sequence-to-sequence models": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image classifiers": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
VOCABULARY, MAX_PARAMETERS = 128, 40_000_000
SIZES = {
    r"(.*_)?vocab_size(_.*)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size": 64,
    r"word_embed_proj_dim|lru_width|.*_embedding_size": 64,
    r"(.*_)?intermediate_size(_.*)?|.*ffn_dim|d_ff|n_inner|d_inner|dff": 128,
    r"hidden_dim|.*ffn_hidden_size|feed_forward_size": 128,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": 2,
    r"(num|n)_((en|de)coder_)?(attention_)?heads?|(en|de)coder_attention_heads|linear_num_\w+_heads": 4,
    r"num_(key_value|kv)_heads": 2,
    r"head_dim|d_kv|d_head|kv_channels|v_head_dim|\w+_lora_rank|linear_\w+_head_dim|attention_head_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|state_size|mamba_d_state|chunk_size|mamba_chunk_size": 8,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_top_?k|moe_k|top_k_experts|mamba_n_groups|n_groups": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"mamba_n_heads|mamba_num_heads": 8,
}
_DRAWS = re.compile(r"drop(out|_path|_connect|_rate)|pdrop|layerdrop|jitter|stochastic_depth")


def architectures():
    return [(task, name) for task, names in TASKS.items() for name in names]


def _settings(config, sizes):
    """The changes to one config's own values."""
    values, changes = config.to_dict(), {}
    layers = values.get("num_hidden_layers")
    for key, value in values.items():
        if isinstance(inner := getattr(config, key, None), T.PreTrainedConfig):
            changes[key] = _shrink(inner, sizes)
        elif _DRAWS.search(key) and isinstance(value, float):
            changes[key] = 0.0
        elif (
            key.endswith(("token_id", "token_index", "_index")) and type(value) is int and value >= VOCABULARY and sizes
        ):
            changes[key] = 1
        elif type(value) is int and value > 0:
            for size in (size for pattern, size in sizes.items() if re.fullmatch(pattern, key)):
                changes[key] = min(size, value)
        elif isinstance(value, list) and sizes and len(value) == layers:
            changes[key] = (
                [*dict.fromkeys(map(repr, value))][1:] and [value[0], next(x for x in value if x != value[0])]
            ) or value[:2]
        elif key in ("depths", "num_block_repeats") and isinstance(value, list | tuple):
            changes[key] = [min(depth, 2) for depth in value]
    return changes


def _shrink(config, sizes):
    changes = _settings(config, sizes)
    with contextlib.suppress(Exception):
        return type(config)(**changes)
    for key, value in changes.items():
        with contextlib.suppress(Exception):
            setattr(config, key, value)
    return config


def _batch(task, config):
    generator = torch.Generator().manual_seed(0)
    if task == "image classifiers":
        size = getattr(config, "image_size", None) or 64
        size = (size, size) if isinstance(size, int) else size
        pixels = torch.randn(4, getattr(config, "num_channels", 3), *size, generator=generator)
        return {"pixel_values": pixels, "labels": torch.tensor([0, 1, 1, 0])}
    ids = torch.randint(4, VOCABULARY - 4, (4, 12), generator=generator)
    mask = (torch.arange(12) < torch.tensor([[12], [7], [10], [5]])).long()
    labels = ids[:, :8].clone() if task == "sequence-to-sequence models" else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _attempts():
    """Configs tie their sizes together in many ways, so try a few and take the first that runs."""
    yield SIZES
    yield SIZES | {r"num_(key_value|kv)_heads": 4}
    yield SIZES | {r"num_(key_value|kv)_heads": 4, "head_dim": 8}
    yield SIZES | {r"mamba_(d_head|head_dim)|head_dim": 16, "num_heads": 8}
    yield {pattern: size for pattern, size in SIZES.items() if re.search("vocab|layers|experts", pattern)}
    yield {}


def shrunk(task, name):
    names = TASKS[task][name]
    build, failure = getattr(T, names if isinstance(names, str) else names[0]), None
    for sizes in _attempts():
        try:
            config = _shrink(build.config_class(), sizes)
            if getattr(config, "image_size", None) == 224 and sizes:
                config.image_size = 64
            if task == "sequence-to-sequence models" and getattr(config, "decoder_start_token_id", None) is None:
                config.decoder_start_token_id = 0
            with torch.device("meta"):
                assert sum(p.numel() for p in build(config).parameters()) < MAX_PARAMETERS, "it stays too large"
            torch.manual_seed(0)
            model, batch = build(config), _batch(task, config)
            for module in model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0.0
            with torch.no_grad():
                model.eval()(**{key: x.clone() for key, x in batch.items()})
            return model.train(), batch
        except Exception as error:
            failure = failure or error
    raise failure
