"""Weights as transformers, peft and diffusers move them, and saves that run in the background or leave some out."""

import copy
import os
import signal
import threading

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import adamw, assert_close, assert_same_state, on_ranks, pair, slow, train_both
from models import GPT2, gpt2, llama, text
from safetensors.torch import save_file

import autopar
from autopar import AutoparError
from autopar.state import folder


def with_lora(model=None, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model or llama(), config)


@pytest.mark.parametrize("strategy", [slow("dp"), "zero3", slow("1d"), slow("pipeline")])
def test_save_pretrained_and_export_open_in_the_library(strategy, tmp_path):
    def check():
        model, reference = pair(gpt2, strategy=strategy)
        train_both(model, reference, text, steps=1)
        model.save_pretrained(tmp_path / "all")
        dist.barrier()
        assert_same_state(GPT2.from_pretrained(tmp_path / "all"), reference)
        if dist.get_rank() == 0 and strategy == "dp":
            model.save_pretrained(tmp_path / "alone")
            assert_same_state(GPT2.from_pretrained(tmp_path / "alone"), reference)
        elif dist.get_rank() == 0:
            with pytest.raises(AutoparError, match=r"gathering weights to save them.*autopar.unsharded"):
                model.save_pretrained(tmp_path / "alone")
        dist.barrier()

        model, reference = pair(lambda: with_lora(modules_to_save=["lm_head"]), strategy=strategy)
        train_both(model, reference, text, steps=1)
        model.save_pretrained(tmp_path / "saved")
        autopar.export(tmp_path / "exported", model)
        for name in ("saved", "exported"):
            torch.manual_seed(0)
            assert_same_state(peft.PeftModel.from_pretrained(llama(), tmp_path / name), reference)

    on_ranks(2, check)


def test_a_diffusers_model_opens_in_diffusers(tmp_path):
    def check():
        from diffusers import UNet2DModel

        sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        model, reference = pair(lambda: UNet2DModel(**sizes, **blocks), strategy="zero3")
        autopar.export(tmp_path / "exported", model)
        model.save_pretrained(tmp_path / "saved")
        for name in ("exported", "saved"):
            assert_same_state(UNet2DModel.from_pretrained(tmp_path / name), reference)

    on_ranks(2, check)


def test_a_background_save_holds_the_state_at_the_call_and_frozen_weights_can_be_left_out(tmp_path):
    def check():
        model, reference = pair(with_lora, strategy="zero3")
        optimizer, may_write, write = adamw(model), threading.Event(), folder.write_chunks
        autopar.train_step(model, **text(0))
        optimizer.step()
        before = {name: p.full_tensor().clone() for name, p in model.named_parameters()}
        folder.write_chunks = lambda *args: may_write.wait(60) and write(*args)
        future = autopar.save(tmp_path / "adapters", model, optimizer, {"step": 1}, wait=False, frozen=False)
        autopar.train_step(model, **text(1))
        optimizer.step()
        with torch.no_grad():
            model.lm_head.weight.fill_(1)
        assert not future.done()
        may_write.set()
        future.result()
        assert autopar.load(tmp_path / "adapters", model, optimizer) == {"step": 1}
        for name, p in model.named_parameters():
            assert_close(p, torch.ones_like(before[name]) if "lm_head" in name else before[name], name, tolerance=0)
        assert {state["step"].item() for state in optimizer.state.values()} == {1}

        autopar.load(tmp_path / "adapters", reference)
        autopar.save(tmp_path / "all", model)
        small, large = (sum(x.stat().st_size for x in (tmp_path / n).rglob("*.distcp")) for n in ("adapters", "all"))
        assert 0 < small < large
        with pytest.raises(AutoparError, match=r"autopar\.json"):
            autopar.save(tmp_path / "all/autopar.json", model, wait=False).result()

    on_ranks(2, check)


def test_a_kill_during_a_background_save_leaves_the_earlier_checkpoint_whole(tmp_path):
    def die_while_saving():
        model, _ = pair(llama, strategy="zero3")
        autopar.save(tmp_path, model, extra="earlier")
        with torch.no_grad():
            model.lm_head.weight.zero_()
        write = folder.write_chunks
        folder.write_chunks = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
        autopar.save(tmp_path, model, extra="later", wait=False).result()

    with pytest.raises(AutoparError):
        on_ranks(2, die_while_saving)
    assert len([*tmp_path.glob("data-*")]) == 2
    model = llama()
    assert autopar.load(tmp_path, model) == "earlier"
    torch.manual_seed(0)
    assert_same_state(model, llama())


def test_load_takes_a_hugging_face_name(tmp_path):
    """From a cache of the Hub, so that nothing is fetched."""
    cache, commit = tmp_path / "models--some--model", "0" * 40
    torch.manual_seed(5)
    (expected := llama()).save_pretrained(cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)

    def check():
        from huggingface_hub import constants

        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(tmp_path), True
        model, _ = pair(llama, strategy="zero3")
        autopar.load("some/model", model)
        assert_same_state(model, expected)
        with pytest.raises(AutoparError, match="some/other is no file or folder"):
            autopar.load("some/other", model)

    on_ranks(2, check)


def test_load_refuses_what_from_pretrained_would_read_otherwise(tmp_path):
    llama(tie_word_embeddings=False).save_pretrained(tmp_path / "untied")
    before = copy.deepcopy((model := llama(tie_word_embeddings=True)).state_dict())
    with pytest.raises(autopar.AutoparError, match=r"Tied in the model, but different in the file.*lm_head\.weight"):
        autopar.load(tmp_path / "untied", model)

    name = "model.layers.0.mlp.up_proj.weight"
    eight_bits = {name: before[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file(eight_bits, tmp_path / "fp8.safetensors")
    with pytest.raises(autopar.AutoparError, match=r"Quantized, with scales.*up_proj"):
        autopar.load(tmp_path / "fp8.safetensors", model, strict=False)

    model.config.quantization_config = {"quant_method": "gptq"}
    model.save_pretrained(tmp_path / "gptq")
    with pytest.raises(autopar.AutoparError, match="quantized by gptq"):
        autopar.load(tmp_path / "gptq", model, strict=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_load_takes_compiled_blocks_and_transposed_experts(tmp_path):
    source, model = llama(), llama()
    torch.save(
        {key.replace(".mlp.", "._orig_mod.mlp."): x for key, x in source.state_dict().items()}, tmp_path / "x.pt"
    )
    autopar.load(tmp_path / "x.pt", model)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text_config = sizes | {"vocab_size": 50, "moe_intermediate_size": 12, "num_experts": 4, "intermediate_size": 16}
    vision_config = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(text_config=text_config, vision_config=vision_config)
    source, model = (transformers.Qwen3VLMoeForConditionalGeneration(config) for _ in range(2))
    config.save_pretrained(tmp_path)
    stored = {key: x.mT.contiguous() if ".experts." in key else x for key, x in source.state_dict().items()}
    save_file(stored, tmp_path / "model.safetensors")
    autopar.load(tmp_path, model)
    torch.testing.assert_close(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
