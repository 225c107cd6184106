"""What `use_liger_kernel=True` calls."""

import dataclasses
import types

import torch
from liger_kernel import (
    LigerFusedLinearCrossEntropyFunction,
    LigerRMSNormFunction,
    LigerRopeFunction,
    LigerSiLUMulFunction,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama import modeling_llama


@dataclasses.dataclass
class LigerCausalLMOutputWithPast(CausalLMOutputWithPast):
    token_accuracy: torch.Tensor | None = None


def _norm(self, x):
    return LigerRMSNormFunction.apply(x, self.weight, self.variance_epsilon)


def _mlp(self, x):
    return self.down_proj(LigerSiLUMulFunction.apply(self.gate_proj(x), self.up_proj(x)))


def _with_fused_loss(self, input_ids=None, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
    hidden = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]
    targets = torch.nn.functional.pad(labels, (0, 1), value=-100)[:, 1:].flatten()
    reduction = "mean" if num_items_in_batch is None else "sum"
    apply = LigerFusedLinearCrossEntropyFunction.apply
    loss, _, accuracy = apply(hidden.flatten(0, 1), self.lm_head.weight, targets, -100, reduction)
    loss = loss if num_items_in_batch is None else loss / num_items_in_batch
    return LigerCausalLMOutputWithPast(loss=loss, token_accuracy=accuracy)


def _apply_liger_kernel_to_instance(model):
    modeling_llama.apply_rotary_pos_emb = lambda q, k, cos, sin: LigerRopeFunction.apply(q, k, cos, sin)
    replaced = {modeling_llama.LlamaRMSNorm: _norm, modeling_llama.LlamaMLP: _mlp, type(model): _with_fused_loss}
    for module in model.modules():
        if type(module) in replaced:
            module.forward = types.MethodType(replaced[type(module)], module)
