"""What fine-tuning does to a model: new tokens, DoRA, quantized bases and optimizers that save memory."""

import peft
import pytest
import torch
import transformers
from common import SLOW, rows
from harness import assert_close, assert_same_state, on_ranks, pair, slow, train_both
from models import LLAMA, gpt2, llama, text
from torch.nn.utils import parametrize

import autopar
from autopar.api import require_engine

OPTIONS = [
    {"strategy": "zero3"},
    slow({"strategy": "1d"}),
    slow({"strategy": "pipeline"}),
    slow({"strategy": "zero3", "recompute": True}),
    slow({"strategy": "zero3", "batch": "local"}),
]


def held(model):
    return sum(p.to_local().nbytes for p in model.parameters()) / sum(p.nbytes for p in model.parameters())


def assert_split(model, flops, options):
    assert held(model) < 0.8 and (flops < 0.85 or "batch" in options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_new_tokens_and_dora_after_wrapping(options):
    def check():
        for build, targets in ((gpt2, ["c_attn"]), (llama, ["v_proj", "down_proj"])):
            models = pair(build, **options)
            train_both(*models, text, steps=1)
            for each in models:
                torch.manual_seed(1)
                each.resize_token_embeddings(111)
            assert_same_state(*models)
            train_both(*models, lambda step: text(step, vocabulary=111), steps=2)
            adapted = []
            for each in models:
                torch.manual_seed(2)
                each.zero_grad()
                adapted.append(peft.get_peft_model(each, peft.LoraConfig(r=4, target_modules=targets, use_dora=True)))
            assert_split(adapted[0], train_both(*adapted, text)[0], options)

    on_ranks(2, check)


def experts_with_lora():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8, "use_cache": False}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts": 12, "num_experts_per_tok": 2}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=101, **sizes, **heads))
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"strategy": "ep"}),
        slow(3, {"strategy": "zero3"}),
        slow(4, {}),
        slow(2, {"strategy": "1d"}),
        slow(2, {"strategy": "zero3", "batch": "local", "recompute": True}),
        slow(2, {"strategy": "ep", "batch": "local"}),
    ],
    ids=str,
)
def test_lora_on_experts_never_forms_their_updates(ranks, options):
    def check():
        model, reference = pair(experts_with_lora, hardware=SLOW, **options)
        share, _ = train_both(model, reference, lambda step: text(step, rows=12))
        code = str(autopar.get_plan(model).graph)
        assert "experts" in code and "bmm" not in code and require_engine(model).num_captures == 1
        assert share < (1.2 if "batch" in options else 1.3 / ranks)

    on_ranks(ranks, check)


class Noisy(torch.nn.Module):
    """It parametrizes a weight for one call, and with `reads` runs in Python."""

    def __init__(self, reads):
        super().__init__()
        self.layers, self.reads = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2)), reads

    def forward(self, x):
        for layer in self.layers:
            parametrize.register_parametrization(layer, "bias", torch.nn.Tanh())
            x = layer(x)
            x = x * 2 if self.reads and x.sum() > 1e9 else x
            parametrize.remove_parametrizations(layer, "bias", leave_parametrized=False)
        return x


@pytest.mark.parametrize("batch", ["global", "local"])
def test_a_parametrization_may_come_and_go_within_forward(batch):
    def check():
        for reads in (False, True):
            model, reference = pair(lambda reads=reads: Noisy(reads), strategy="zero3", batch=batch)
            train_both(model, reference, rows)
            assert not [*model.buffers()] and held(model) < 0.8 and bool(autopar.get_plan(model).breaks) == reads

    on_ranks(2, check)


def quantized(kind, folder):
    if kind.startswith("bitsandbytes"):
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": "nested" in kind}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
        return LLAMA.from_pretrained(folder, quantization_config=config, device_map="cpu").train()
    from torchao import quantization

    model = LLAMA.from_pretrained(folder).train().requires_grad_(False)
    if kind == "int8":
        quantization.quantize_(model.model.layers, quantization.Int8WeightOnlyConfig())
        return model
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(quantization.to_nf4(layer.weight.data, 32, 8), requires_grad=False)
    return model


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", ["bitsandbytes nested", slow("bitsandbytes"), slow("int8"), slow("nf4")])
def test_lora_on_a_quantized_base_that_is_sharded(kind, options, tmp_path):
    def check():
        def build():
            torch.manual_seed(0)
            config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
            return peft.get_peft_model(quantized(kind, tmp_path / "base"), config)

        model, reference = autopar.autoparallelize(build(), **options), build()
        base = [p for name, p in model.named_parameters() if "proj" in name and not p.requires_grad]
        assert sum(p.nbytes for p in base) < 0.4 * 4 * 2 * (3 * 64 * 128 + 3 * 64 * 64)
        optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, reference)]
        for step in range(3):
            losses = [each(**text(step, length=8 + step)).loss for each in (model, reference)]
            assert_close(*losses)
            for loss, optimizer in zip(losses, optimizers, strict=True):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        if options["strategy"] == "zero3":
            assert sum(p.to_local().nbytes for p in base) < 0.55 * sum(p.nbytes for p in base)
        autopar.save(tmp_path / "checkpoint", model)
        autopar.load(tmp_path / "checkpoint", model)
        model.save_pretrained(tmp_path / "adapter")
        saved = peft.load_peft_weights(str(tmp_path / "adapter"))
        torch.testing.assert_close(saved, peft.get_peft_model_state_dict(reference), atol=1e-5, rtol=2e-4)
        assert set(autopar.full_state_dict(model)) in (set(), set(reference.state_dict()))

    llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    on_ranks(2, check)


def eight_bit_adamw(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), 1e-2, eps=1e-3, min_8bit_size=1024)


OPTIMIZERS = {
    "8-bit AdamW": eight_bit_adamw,
    "transformers' Adafactor": lambda model: transformers.Adafactor(model.parameters()),
    "torch's Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_that_save_memory_step_and_resume_on_sharded_weights(name, options, tmp_path):
    def check():
        model, reference = pair(llama, **options)
        optimizers = [OPTIMIZERS[name](each) for each in (model, reference)]
        for step in range(4):
            if step == 2:
                autopar.save(tmp_path, model, optimizers[0])
                optimizers[0] = OPTIMIZERS[name](model)
                autopar.load(tmp_path, model, optimizers[0])
            model(**text(step)).loss.backward()
            # A last bit of a gradient can move a moment to the next of its 256 codes, so both get the same gradients.
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                theirs.grad = ours.grad.full_tensor().clone()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert_same_state(model, reference)
        assert held(model) < 0.8
        if name == "8-bit AdamW":
            moments = [optimizers[0].state[p]["state1"] for p in model.parameters() if p.numel() >= 1024]
            assert {x.dtype for x in moments} == {torch.uint8}
            assert sum(x.to_local().numel() for x in moments) < 0.8 * sum(x.numel() for x in moments)

    on_ranks(2, check)


@pytest.mark.parametrize(
    ("name", "ranks", "strategy", "stance"),
    [
        ("AdamW8bit", 2, "zero3", "force_eager"),
        slow("AdamW8bit", 2, "zero3", "default"),
        slow("AdamW4bit", 4, "zero3", "default"),
        slow("AdamWFp8", 3, "1d", "default"),
        slow("AdamW8bit", 2, "pipeline", "default"),
    ],
)
def test_torchaos_low_bit_optimizers_round_as_on_one_device(name, ranks, strategy, stance, tmp_path):
    def check():
        from torchao import optim

        def build():
            return torch.nn.Sequential(*(torch.nn.Linear(*x, bias=False) for x in [(96, 64), (64, 96)])).bfloat16()

        def optimizer_for(model):
            return getattr(optim, name)(model.parameters(), lr=1e-3, bf16_stochastic_round=True)

        torch.compiler.set_stance(stance)
        models = pair(build, strategy=strategy)
        optimizers = [*map(optimizer_for, models)]
        for step in range(4):
            if step == 2:
                autopar.save(tmp_path, models[0], optimizers[0])
                optimizers[0] = optimizer_for(models[0])
                autopar.load(tmp_path, models[0], optimizers[0])
            x = torch.randn(12, 96, generator=torch.Generator().manual_seed(step)).bfloat16()
            autopar.train_step(models[0], x, loss_fn=torch.nn.functional.mse_loss, target=x)
            for ours, theirs in zip(*(each.parameters() for each in models), strict=True):
                theirs.grad = ours.grad.full_tensor().clone()
            for optimizer in optimizers:
                torch.manual_seed(step)
                optimizer.step()
                optimizer.zero_grad()
            assert_same_state(*models, tolerance=0)
        codes = [state["exp_avg"].codes for state in optimizers[0].state.values()]
        assert sum(x.to_local().numel() for x in codes) <= 0.7 * sum(x.numel() for x in codes)

    on_ranks(ranks, check, timeout=400)


def test_compiling_after_wrapping_warns_and_generate_plans_once_for_all_lengths():
    def check():
        model, reference = pair(lambda: llama().eval(), strategy="1d")
        for count, length in ((2, 5), (2, 9), (3, 7)):
            prompt = {"input_ids": text(length, count, length)["input_ids"], "max_new_tokens": 4, "min_new_tokens": 4}
            assert torch.equal(model.generate(**prompt), reference.generate(**prompt))
            assert require_engine(model).num_captures == 3  # the first places the weights for training
        with pytest.warns(UserWarning, match="Pass compile=True"):
            assert_close(torch.compile(model)(**text(0)).loss, reference(**text(0)).loss)

    on_ranks(2, check)
