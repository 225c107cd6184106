"""An expert's rewrites, for DDP to wrap: no padding, and the head on labelled rows alone."""

import torch
import torch.nn.functional as F
import transformers


def _each_sequence(module, query, key, value, mask, scaling=None, lengths=(), **kwargs):
    parts = zip(*(x.split(lengths, 2) for x in (query, key, value)), strict=True)
    results = [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling) for q, k, v in parts]
    return torch.cat([x.transpose(1, 2) for x in results], 1), None


transformers.AttentionInterface.register("each_sequence", _each_sequence)


class Rewritten(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.device = model, model.device


class PackedCausal(Rewritten):
    def __init__(self, model):
        super().__init__(model.get_base_model() if hasattr(model, "peft_config") else model)
        self.model.config._attn_implementation = "each_sequence"

    def forward(self, input_ids, attention_mask, labels):
        shown = attention_mask.bool()
        positions, targets = (attention_mask.cumsum(1) - 1)[shown], F.pad(labels[:, 1:], (0, 1), value=-100)[shown]
        lengths = attention_mask.sum(1).tolist()
        hidden = self.model.base_model(input_ids[shown][None], position_ids=positions[None], lengths=lengths)[0][0]
        logits = self.model.lm_head(hidden[targets != -100])
        return transformers.modeling_outputs.CausalLMOutput(F.cross_entropy(logits.float(), targets[targets != -100]))


class LabelledMasked(Rewritten):
    def forward(self, input_ids, labels):
        logits = self.model.cls(self.model.bert(input_ids)[0][labels != -100])
        return transformers.modeling_outputs.MaskedLMOutput(F.cross_entropy(logits.float(), labels[labels != -100]))


def _after_prompt(module, query, key, value, mask, scaling=None, lengths=(), **kwargs):
    """The first sequence is a prompt, and each of the others attends to it as well."""
    (q, *queries), (k, *keys), (v, *values) = (x.split(lengths, 2) for x in (query, key, value))
    results = [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)]
    for q, own_key, own_value in zip(queries, keys, values, strict=True):
        shown = torch.ones(q.shape[2], lengths[0] + q.shape[2], dtype=torch.bool, device=q.device).tril(lengths[0])
        both = torch.cat([k, own_key], 2), torch.cat([v, own_value], 2)
        results.append(F.scaled_dot_product_attention(q, *both, shown, scale=scaling, enable_gqa=True))
    return torch.cat([x.transpose(1, 2) for x in results], 1), None


transformers.AttentionInterface.register("after_prompt", _after_prompt)


class SharedPrompt(Rewritten):
    """For rows that all answer one prompt. It gives the log-probabilities of their answers' tokens."""

    def __init__(self, model):
        super().__init__(model)
        self.model.config._attn_implementation = "after_prompt"

    def forward(self, prompt, answers, shown):
        lengths, places = [len(prompt), *shown.sum(1).tolist()], shown.nonzero()[:, 1]
        ids, positions = (
            torch.cat([prompt, answers[shown]]),
            torch.cat([torch.arange(len(prompt)), len(prompt) + places]),
        )
        hidden = self.model.base_model(ids[None], position_ids=positions[None], lengths=lengths, use_cache=False)[0][0]
        before = torch.where(places == 0, 0, torch.arange(len(places))) + len(prompt) - 1
        scores = -F.cross_entropy(self.model.lm_head(hidden[before]), answers[shown], reduction="none")
        return scores.new_zeros(shown.shape).masked_scatter(shown, scores)
