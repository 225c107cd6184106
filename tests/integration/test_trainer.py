"""Our Trainer on two ranks against the stock one in one process."""

import importlib
import os

import peft
import pytest
import torch
import transformers
from harness import DEVICE, assert_same_state, on_cuda, on_ranks, slow
from kernel_libraries import installed
from models import LLAMA, llama
from trainers import assert_same_log, collate, examples, log_of

import autopar
from autopar.integrations.hf import Trainer


def accuracy(prediction):
    counted = prediction.label_ids[:, 1:] != -100
    return {
        "right": (prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:])[counted].mean(),
        "rows": len(counted),
    }


def train(kind, folder, ranks, lora=False, resume=None, settings=None, **options):
    os.environ.update(MASTER_ADDR="127.0.0.1")
    torch.manual_seed(0)
    model = llama(use_cache=False, num_hidden_layers=1)
    model = (
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM"))
        if lora
        else model
    )
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4 // ranks,
        per_device_eval_batch_size=4 // ranks,
        gradient_accumulation_steps=2,
        max_steps=6,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        use_cpu=DEVICE == "cpu",
        report_to=[],
        disable_tqdm=True,
        **settings or {},
    )
    if kind is Trainer and not options:
        autopar.autoparallelize(model, strategy="1d", batch="per_rank")
    trainer = kind(model, arguments, collate, examples(29), examples(7), compute_metrics=accuracy, **options)
    trainer.train(resume)
    trainer.save_model(folder / "final")
    return log_of(trainer)


@pytest.mark.parametrize("lora", [False, slow(True)])
def test_the_loss_curve_and_metrics_are_the_stock_trainers_also_after_a_resume(lora, tmp_path):
    (expected,) = on_ranks(1, train, transformers.Trainer, tmp_path / "stock", 1, lora)
    stock_checkpoint = str(tmp_path / "stock/checkpoint-3")
    (expected_resumed,) = on_ranks(1, train, transformers.Trainer, tmp_path / "stock again", 1, lora, stock_checkpoint)
    first = on_ranks(2, train, Trainer, tmp_path / "ours", 2, lora, timeout=300)[0]
    options, checkpoint = {"autopar_options": {"strategy": "zero3"}}, str(tmp_path / "ours/checkpoint-3")
    resumed = on_ranks(2, lambda: train(Trainer, tmp_path / "resumed", 2, lora, checkpoint, **options), timeout=300)[0]
    assert [key for key, _ in expected].count("loss") == 6
    assert_same_log(first, expected)
    assert_same_log(resumed, expected_resumed)

    def opened(name):
        torch.manual_seed(0)
        return (
            peft.PeftModel.from_pretrained(llama(num_hidden_layers=1), tmp_path / name)
            if lora
            else LLAMA.from_pretrained(tmp_path / name)
        )

    assert_same_state(opened("resumed/final"), opened("stock/final"))


@pytest.mark.parametrize(
    "settings",
    [
        on_cuda({"fp16": True, "use_liger_kernel": True, "prediction_loss_only": True}),
        on_cuda({"bf16": True, "prediction_loss_only": True}, is_slow=True),
    ],
    ids=str,
)
def test_the_loss_curve_is_the_stock_trainers_in_16_bits_and_with_ligers_kernels(settings, tmp_path):
    def run(kind, ranks, **options):
        class CountingRows(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                programs.clear()

            def on_step_end(self, *args, **kwargs):
                rows.append(programs["swiglu"])

        with installed():
            programs, rows = importlib.import_module("launching").programs, []
            log = train(kind, tmp_path / str(ranks), ranks, settings=settings, callbacks=[CountingRows], **options)
        return log, rows

    ((expected, all_rows),) = on_ranks(1, run, transformers.Trainer, 1)
    actual, own_rows = on_ranks(2, lambda: run(Trainer, 2, autopar_options={"strategy": "zero3"}), timeout=300)[0]
    assert_same_log(actual, expected, tolerance=2e-2)
    if "use_liger_kernel" in settings:  # a step with a capture also runs trials
        assert min(own / total for own, total in zip(own_rows, all_rows, strict=True)) == 0.5


def test_the_stock_trainer_and_ddp_point_to_ours(tmp_path):
    def check():
        model = autopar.autoparallelize(llama())
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", report_to=[])
        for wrap in (
            lambda: transformers.Trainer(model, arguments, collate, examples(4)).train(),
            lambda: torch.nn.parallel.DistributedDataParallel(model),
        ):
            with pytest.raises(autopar.AutoparError, match=r"autopar\.integrations\.hf\.Trainer"):
                wrap()

    on_ranks(2, check)
