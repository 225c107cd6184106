"""The models of the published runs, on the meta device, with the parts of their recipes that change time or memory."""

import contextlib
import functools
import math
from unittest import mock

import torch
import transformers

from autopar.integrations.lora import with_lora
from autopar.passes.optimize import head_scores
from autopar.search.blocks import Block

# Hidden size, MLP size, heads, key heads, layers and vocabulary.
_LLAMAS = {
    "llama3-8b": (4096, 14336, 32, 8, 32, 128256),
    "llama3-70b": (8192, 28672, 64, 8, 80, 128256),
    "llama3.2-3b": (3072, 8192, 24, 8, 28, 128256),
    "llama2-7b": (4096, 11008, 32, 32, 32, 32000),
    "llama2-13b": (5120, 13824, 40, 40, 40, 32000),
    "llama2-34b": (8192, 22016, 64, 8, 48, 32000),
    "llama2-70b": (8192, 28672, 64, 8, 80, 32000),
    "tinyllama-1.1b": (2048, 5632, 32, 4, 22, 32000),
    "llama-13b-128k": (5120, 13824, 40, 40, 40, 128000),
}
# Hidden size, heads and layers. The MPTs of those runs have GPT-2's architecture.
_MPTS = {
    "mpt-1b": (2048, 16, 24),
    "mpt-3b": (2560, 32, 32),
    "mpt-7b": (4096, 32, 32),
    "mpt-13b": (5120, 40, 40),
    "mpt-30b": (7168, 56, 48),
    "mpt-70b": (8192, 64, 80),
}


def config_of(name, length):
    if name in _LLAMAS:
        keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"
        sizes = dict(zip((*keys, "vocab_size"), _LLAMAS[name], strict=True))
        return transformers.LlamaConfig(**sizes, tie_word_embeddings=name == "llama3.2-3b")
    if name in _MPTS:
        sizes = dict(zip(("n_embd", "n_head", "n_layer"), _MPTS[name], strict=True))
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return transformers.GPT2Config(
            **sizes, **no_dropout, vocab_size=50368, n_positions=length, activation_function="gelu"
        )
    if name == "qwen3-4b":
        sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
        return transformers.Qwen3Config(**sizes, tie_word_embeddings=True)
    assert name == "qwen3-30b-a3b"
    return transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)


class Trained(torch.nn.Module):
    """autopar would fuse the head with its loss. Most of the runs hold all their logits in fp32, and so does this."""

    def __init__(self, model, narrows_activations, holds_logits):
        super().__init__()
        self.model, self.narrows_activations, self.holds_logits = model, narrows_activations, holds_logits

    def forward(self, ids):
        embedded = self.model.get_input_embeddings()(ids)
        embedded = embedded.bfloat16() if self.narrows_activations else embedded
        if not self.holds_logits:
            return self.model(inputs_embeds=embedded, labels=ids, use_cache=False).loss
        scores = self.model(inputs_embeds=embedded, use_cache=False).logits.float().log_softmax(-1)
        return torch.nn.functional.nll_loss(scores.flatten(0, 1), ids.flatten())


def in_float8(model):
    from torchao.float8 import convert_to_float8_training

    return convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")


class Narrowed(torch.nn.Module):
    def forward(self, weight):
        return weight.bfloat16()


def narrow_weights(module):
    """FSDP's mixed precision casts every weight. Autocast leaves out those of a grouped product."""
    for name, weight in [*module.named_parameters(recurse=False)]:
        if weight.dtype == torch.float32:
            torch.nn.utils.parametrize.register_parametrization(module, name, Narrowed(), unsafe=True)


def build(run):
    """FSDP's mixed precision keeps activations in 16 bits. Autocast, which the MPT runs use, keeps residuals in 32."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(run["model"], int(run["seq"])))
        model = model.to(torch.bfloat16 if run["precision"] == "bf16" else torch.float32).train()
        model = in_float8(model) if run["precision"] == "float8" else model
        for experts in (x for name, x in model.named_modules() if name.endswith(".experts")):
            narrow_weights(experts)
        model = with_lora(model, int(run["lora"])).bfloat16() if run["lora"] else model
    # Compiling fuses the loss, but torchtitan did not compile it in 2024. The others have a loss for split logits.
    is_fused = run["compile"] == "1" and "202412" not in run["source"]
    holds_logits = not is_fused and run["cluster"] not in ("nemo", "aleph")
    return Trained(model, narrows_activations=run["model"] not in _MPTS, holds_logits=holds_logits)


def unfused_head(model):
    """autopar would also take log-probabilities in chunks."""
    patch = mock.patch.object(head_scores, "_LEAST_CHUNKS", math.inf)
    return patch if model.holds_logits else contextlib.nullcontext()


def recomputing(policy):
    """torchtitan's "selective" keeps attention's result and every second product's, and computes the rest again."""
    whole = Block.everything.func

    def selected(block):
        products = [node for node in block.nodes if node.target is torch.ops.aten.linear.default]
        attentions = [x for x in block.nodes if x.target is torch.ops.aten.scaled_dot_product_attention.default]
        return whole(block).difference(products[::2], attentions)

    patch = mock.patch.object(Block, "everything", property(functools.cache(selected)))
    return patch if policy == "selective" else contextlib.nullcontext()
