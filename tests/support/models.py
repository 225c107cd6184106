"""Tiny models, each with a function that makes a batch for it."""

import torch
import transformers as T

T.logging.set_verbosity_error()
# Ranks fork from a process that has imported this file, so name the classes here and they are loaded once.
GPT2, LLAMA, BERT, VIT = T.GPT2LMHeadModel, T.LlamaForCausalLM, T.BertForMaskedLM, T.ViTForImageClassification
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def gpt2(dropout=0.0, **config):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "vocab_size": 101} | config
    return GPT2(T.GPT2Config(**sizes, resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout))


def llama(**config):
    return LLAMA(T.LlamaConfig(**SMALL | {"num_key_value_heads": 2, "vocab_size": 101} | config))


def bert(**config):
    return BERT(T.BertConfig(**SMALL | QUIET | {"vocab_size": 101, "max_position_embeddings": 64} | config))


def vit(**config):
    return VIT(T.ViTConfig(**SMALL | QUIET | {"image_size": 16, "patch_size": 4, "num_labels": 5} | config))


def text(step, rows=4, length=12, vocabulary=101, padded=True):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(vocabulary, (rows, length), generator=generator)
    if not padded:
        return {"input_ids": ids, "labels": ids}
    lengths = torch.randint(2, length + 1, (rows, 1), generator=generator)
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def barely_padded(step):
    batch = text(step, rows=2, length=64, padded=False)
    return batch | {"attention_mask": (torch.arange(64) < torch.tensor([[64], [59]])).long()}


def images(step, rows=4):
    generator = torch.Generator().manual_seed(step)
    pixels = torch.randn(rows, 3, 16, 16, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(5, (rows,), generator=generator)}


MODELS = {"gpt2": (gpt2, text), "llama": (llama, text), "bert": (bert, text), "vit": (vit, images)}


class Lambda(torch.nn.Module):
    """A function as a model. Keywords become attributes, and the function then gets the model as its first argument."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.bound = function, bool(members)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args) if self.bound else self.function(*args)


def chat(step, rows=6, length=24, vocabulary=101, side="right"):
    """Rows of a third to all of `length`, of which the first half is a prompt with no labels."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(3, vocabulary, (rows, length), generator=generator)
    lengths = torch.randint(length // 3, length + 1, (rows, 1), generator=generator)
    positions = torch.arange(length) - (length - lengths if side == "left" else 0)
    mask = (positions >= 0) & (positions < lengths)
    labels = ids.masked_fill(~mask | (positions < lengths // 2), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def answers(step, prompts=2, each=3, length=40, vocabulary=101, side="right"):
    """Several answers to each prompt, in any order. On the left `side`, the prompts end at one position."""
    generator, rows, longest = torch.Generator().manual_seed(step), prompts * each, 2 * length // 3
    of_row = torch.randperm(rows, generator=generator) % prompts
    ids = torch.randint(3, vocabulary, (rows, length), generator=generator)
    sizes = torch.randint(longest * 3 // 4, longest + 1, (prompts, 1), generator=generator)[of_row]
    positions = torch.arange(length) - (longest - sizes if side == "left" else 0)
    ids = torch.where(positions < sizes, ids[:prompts][of_row], ids)
    mask = (positions >= 0) & (positions < sizes + torch.randint(2, length - longest, (rows, 1), generator=generator))
    labels = ids.masked_fill(~mask | (positions < sizes), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}
