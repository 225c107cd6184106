"""Each example runs under torchrun. Those that take a pretrained model get a tiny one; test_install.py has the real."""

import re

import pytest
import tokenizers
import torch
import transformers
from harness import slow
from models import gpt2
from scripts import EXAMPLES, Shell, assert_both_runs_agree, check_finetune, check_trl_lora


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def tiny(tmp_path):
    """The option for a model that reads text byte by byte, and has dropout as pretrained ones do."""
    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.ByteLevelBPETokenizer({letter: at for at, letter in enumerate(letters)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise._tokenizer, eos_token="<end>")
    torch.manual_seed(0)
    model = gpt2(0.1, vocab_size=len(letters), n_positions=128, bos_token_id=0, eos_token_id=0)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "tiny")
    return "--model=tiny"


@pytest.mark.parametrize("launcher", ["python", slow("torchrun --nproc-per-node=2")])
def test_the_demo_matches_one_device(launcher, shell):
    first, last = assert_both_runs_agree(shell(f"{launcher} '{EXAMPLES}/demo.py' --steps=4"))
    assert last < first


def test_a_model_is_fine_tuned_on_a_text_file(shell, tiny):
    printed = check_finetune(shell, f"{tiny} --steps=5 --strategy=1d --learning-rate=1e-3")
    assert re.search("recompute activations +applied", printed)


def test_the_plain_loop_resumes_after_a_crash(shell):
    printed = shell.torchrun(f"--max-restarts=1 '{EXAMPLES}/plain_loop.py' --checkpoint=saved --steps=30 --crash-at=15")
    assert re.findall(r"step (\d+)", printed) == ["10", "20", "30"]


def test_the_trainer_script_saves_a_model(shell, tmp_path):
    assert "eval_loss" in shell.torchrun(f"'{EXAMPLES}/trainer.py' --output=trained --steps=3")
    assert (tmp_path / "trained/model.safetensors").exists()


def test_the_lora_script_trains_and_generates(shell, tiny):
    assert re.search(r"(?s)step 3: loss.*A function.", shell.torchrun(f"'{EXAMPLES}/lora.py' {tiny} --steps=3"))


def test_the_ddp_script_gives_the_weights_of_its_stock_form(shell, tmp_path):
    scripts = {"ours.pt": EXAMPLES / "ddp_script.py", "stock.pt": shell.stock_form("ddp_script.py")}
    printed = {shell.torchrun(f"'{script}' --steps=3 --output={name}") for name, script in scripts.items()}
    assert len(printed) == 1
    torch.testing.assert_close(*(torch.load(tmp_path / name) for name in scripts), atol=1e-4, rtol=0)


def test_the_trl_script_gives_the_log_of_its_stock_form(shell, tiny):
    check_trl_lora(shell, f"{tiny} --steps=5")
