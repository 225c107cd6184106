"""Jobs with batches as people really feed them: padded, and partly labelled."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pydoc_data.topics import topics

import by_hand
import peft
import torch
import transformers as T
from cases import Regime

PRETRAINED = "distilbert/distilgpt2"


@dataclasses.dataclass(frozen=True)
class Job:
    model: Callable
    batch: Callable
    rewrite: Callable | None = None

    def length_at(self, step):
        return 1


def llama():
    return Regime(256, 32000, 6, 128).model()


def with_lora():
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=8, target_modules="all-linear"))
    return model.train()


def with_checkpointing():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    return T.BertForMaskedLM(T.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))


def convnext():
    torch.manual_seed(0)
    config = T.ConvNextConfig(num_stages=3, hidden_sizes=[64, 128, 256], depths=[2, 2, 2], num_labels=10)
    return T.ConvNextForImageClassification(config)


def pretrained():
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return T.AutoModelForCausalLM.from_pretrained(PRETRAINED, use_cache=False, **quiet).train()


def padded(rows, unlabelled):
    """To the longest row. The share `unlabelled` of each row, from its start, has no labels."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    lengths, positions = torch.tensor([*map(len, rows)])[:, None], torch.arange(ids.shape[1])
    labels = ids.masked_fill((positions >= lengths) | (positions < (lengths * unlabelled).long()), -100)
    return {"input_ids": ids, "attention_mask": (positions < lengths).long(), "labels": labels}


def chats(step):
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(42, 129, (6,), generator=generator).tolist()
    return padded([torch.randint(32000, (length,), generator=generator) for length in lengths], 0.5)


def full_rows(step):
    return padded([*torch.randint(32000, (4, 128), generator=torch.Generator().manual_seed(step))], 0)


def masked(step):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(30522, (4, 128), generator=generator)
    chosen = torch.rand(4, 128, generator=generator) < 0.15
    return {"input_ids": ids.masked_fill(chosen, 103), "labels": ids.masked_fill(~chosen, -100)}


def images(step):
    generator = torch.Generator().manual_seed(step)
    pixels = torch.randn(16, 3, 64, 64, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(10, (16,), generator=generator)}


@functools.cache
def _paragraphs():
    """Those of Python's language reference, which comes with Python, that have at least 15 words."""
    texts = (" ".join(each.split()) for topic in topics.values() for each in re.split(r"\n\n", topic))
    texts = [*dict.fromkeys(text for text in texts if len(text.split()) >= 15)]
    return T.AutoTokenizer.from_pretrained(PRETRAINED)(texts, truncation=True, max_length=256).input_ids


def real_text(step):
    chosen = torch.randint(len(_paragraphs()), (6,), generator=torch.Generator().manual_seed(step))
    return padded([torch.tensor(_paragraphs()[number]) for number in chosen], 0)


JOBS = {
    "chat": Job(llama, chats, by_hand.PackedCausal),
    "lora": Job(with_lora, chats, by_hand.PackedCausal),
    "checkpointing": Job(with_checkpointing, chats, by_hand.PackedCausal),
    "masked": Job(bert, masked, by_hand.LabelledMasked),
    "convnext": Job(convnext, images),
    "real-text": Job(pretrained, real_text, by_hand.PackedCausal),
    "no-padding": Job(llama, full_rows, by_hand.PackedCausal),
}
