"""The models and batches that the benchmarks run."""

import dataclasses

import torch
import transformers


@dataclasses.dataclass(frozen=True)
class Regime:
    """A model with heads of 64 and no dropout. A Llama's MLP is 2.75 times as wide as the hidden size."""

    hidden: int
    vocabulary: int
    rows: int
    length: int  # of a text, or of an image's side
    layers: int = 4
    family: str = "Llama"
    lengths: int = 1  # how many take turns, above and below `length`

    def model(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": self.hidden, "num_hidden_layers": self.layers, "num_attention_heads": self.hidden // 64}
        text = sizes | {"vocab_size": self.vocabulary, "use_cache": False}
        if self.family == "Llama":
            config = transformers.LlamaConfig(**text, intermediate_size=self.hidden * 11 // 4)
            return transformers.LlamaForCausalLM(config)
        if self.family == "GPT-2":
            config = transformers.GPT2Config(**text, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
            return transformers.GPT2LMHeadModel(config)
        if self.family == "BERT":  # with its dropout, for the memory benchmark
            return transformers.BertForMaskedLM(transformers.BertConfig(**text, intermediate_size=4 * self.hidden))
        config = transformers.ViTConfig(**sizes, intermediate_size=4 * self.hidden, image_size=self.length)
        return transformers.ViTForImageClassification(config)

    def length_at(self, step):
        """They lie evenly within a quarter of `length` either way, and the furthest come first."""
        distance = self.length // 4 * (self.lengths - step % self.lengths // 2 * 2) // self.lengths
        return self.length + (-1) ** step * distance if self.lengths > 1 else self.length

    def batch(self, step=0):
        generator = torch.Generator().manual_seed(step)
        if self.family == "ViT":
            pixels = torch.randn(self.rows, 3, self.length, self.length, generator=generator)
            return {"pixel_values": pixels, "labels": torch.randint(2, (self.rows,), generator=generator)}
        ids = torch.randint(self.vocabulary, (self.rows, self.length_at(step)), generator=generator)
        return {"input_ids": ids, "labels": ids}


REGIMES = {
    "small": Regime(256, 2048, 4, 64),
    "weights": Regime(1024, 8192, 2, 64),
    "activations": Regime(256, 2048, 16, 256),
    "vocabulary": Regime(256, 32000, 4, 128),
    "between": Regime(512, 8192, 4, 64),
    "between-long": Regime(384, 16000, 4, 128),
    "gpt2": Regime(768, 50257, 2, 128, layers=12, family="GPT-2"),
}

_LLAMA_3 = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 64, 80)}


def llama_3(size, rows, layers=None, length=4096):
    """In bf16, on the meta device, with its batch."""
    hidden, inner, heads, depth = _LLAMA_3[size]
    config = transformers.LlamaConfig(
        hidden_size=hidden, intermediate_size=inner, num_attention_heads=heads, num_hidden_layers=layers or depth,
        num_key_value_heads=8, vocab_size=128256, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        ids = torch.zeros(rows, length, dtype=torch.long)
        return transformers.LlamaForCausalLM(config).bfloat16(), {"input_ids": ids, "labels": ids}
