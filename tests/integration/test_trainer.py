"""Our Trainer against the stock one under DDP."""

import importlib
import os

import peft
import pytest
import torch
import transformers
from harness import DEVICE, Meter, assert_same_state, on_cuda, on_ranks, slow
from kernel_libraries import installed
from models import LLAMA, llama
from trainers import Examples, assert_same_log, assert_same_run, collate, examples, grid, log_of, outcome

import autopar
from autopar.integrations.hf import Trainer, parallel


def accuracy(prediction):
    counted = prediction.label_ids[:, 1:] != -100
    return {
        "right": (prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:])[counted].mean(),
        "rows": len(counted),
    }


def train(kind, folder, lora=False, resume=None, settings=None, wrapped_with=None, **options):
    os.environ.update(MASTER_ADDR="127.0.0.1")
    torch.manual_seed(0)
    model = llama(use_cache=False, num_hidden_layers=2)
    model = (
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM"))
        if lora
        else model
    )
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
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
    if wrapped_with:
        autopar.autoparallelize(model, **wrapped_with)
    trainer = kind(model, arguments, collate, rows := Examples(29), examples(7), compute_metrics=accuracy, **options)
    trainer.train(resume)
    trainer.save_model(folder / "final")
    return outcome(model, log_of(trainer)) | {"read": rows.read}


@pytest.mark.parametrize(
    ("strategy", "ranks", "lora"), [("1d", 2, False), slow("zero3", 2, True), slow("1d", 2, True), *grid(False)]
)
def test_the_log_and_the_weights_are_the_stock_trainers_also_after_a_resume(strategy, ranks, lora, tmp_path):
    def run(kind, name, resume=None, **options):
        checkpoint = resume and str(tmp_path / resume / "checkpoint-3")
        return on_ranks(ranks, lambda: train(kind, tmp_path / name, lora, checkpoint, **options), timeout=300)[0]

    stock = run(transformers.Trainer, "stock")
    ours = run(Trainer, "ours", wrapped_with={"strategy": strategy, "batch": "per_rank"})
    assert [key for key, _ in stock["log"]].count("loss") == 6
    assert_same_run(ours, stock, strategy)
    assert ours["read"] == stock["read"]  # only its own samples
    resumed = run(Trainer, "resumed", "ours", autopar_options={"strategy": "zero3"})
    assert_same_run(resumed, run(transformers.Trainer, "stock again", "stock"), "zero3")

    def opened(name):
        torch.manual_seed(0)
        return (
            peft.PeftModel.from_pretrained(llama(), tmp_path / name) if lora else LLAMA.from_pretrained(tmp_path / name)
        )

    for name in ("ours", "resumed"):
        assert_same_state(opened(f"{name}/final"), opened("stock/final"))


@pytest.mark.parametrize(
    "settings",
    [
        on_cuda({"fp16": True, "use_liger_kernel": True, "prediction_loss_only": True}),
        on_cuda({"bf16": True, "prediction_loss_only": True}, is_slow=True),
    ],
    ids=str,
)
def test_the_loss_curve_is_the_stock_trainers_in_16_bits_and_with_ligers_kernels(settings, tmp_path):
    def run(kind, **options):
        class CountingRows(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                programs.clear()

            def on_step_end(self, *args, **kwargs):
                rows.append(programs["swiglu"])

        with installed():
            programs, rows = importlib.import_module("launching").programs, []
            found = train(kind, tmp_path / str(bool(options)), settings=settings, callbacks=[CountingRows], **options)
        return found["log"], rows

    expected, stock_rows = on_ranks(2, run, transformers.Trainer)[0]
    actual, own_rows = on_ranks(2, lambda: run(Trainer, autopar_options={"strategy": "zero3"}), timeout=300)[0]
    assert_same_log(actual, expected, tolerance=2e-2)
    if "use_liger_kernel" in settings:  # a step with a capture also runs trials
        assert min(own / stock for own, stock in zip(own_rows, stock_rows, strict=True)) == 1


@pytest.mark.parametrize("strategy", [slow("dp"), slow("zero3")])
def test_the_ranks_share_the_work_of_torchs_muon_and_resume_it(strategy, tmp_path):
    class Muon(torch.optim.Muon):
        def __init__(self, groups, **settings):
            super().__init__([p for group in groups for p in group["params"] if p.ndim == 2], **settings)

    def run(kind, name, resume=None, **options):
        class CountingFlops(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *args, **kwargs):
                meter.__enter__()

            def on_optimizer_step(self, *args, **kwargs):
                meter.__exit__(None, None, None)

        meter = Meter()
        options |= {"optimizer_cls_and_kwargs": (Muon, {"lr": 0.02}), "callbacks": [CountingFlops]}
        return train(kind, tmp_path / name, resume=resume, **options)["log"], meter.flops

    def runs(kind, name, **options):
        first = on_ranks(2, lambda: run(kind, name, **options), timeout=300)
        return first, on_ranks(
            2, lambda: run(kind, "again", str(tmp_path / name / "checkpoint-3"), **options), timeout=300
        )

    ours = runs(Trainer, "ours", autopar_options={"strategy": strategy, "optimizer": "muon"})
    for found, stock in zip(ours, runs(transformers.Trainer, "stock"), strict=True):
        assert_same_log(found[0][0], stock[0][0], tolerance=2e-2)  # it iterates in bf16
        assert 0 < 2 * max(flops for _, flops in found) <= 1.25 * stock[0][1]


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


def test_a_subclass_keeps_its_loader_and_its_saving_and_what_cannot_apply_is_refused(tmp_path):
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, 3, collate_fn=collate))

        def _save(self, output_dir=None, state_dict=None):
            if self.args.should_save:
                self.model.model.save_pretrained(output_dir)

    def check():
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", report_to=[])
        with pytest.raises(autopar.AutoparError, match="batch='global' cannot apply"):
            Trainer(llama(), arguments, autopar_options={"batch": "global"})
        return train(parallel(Own), tmp_path / "ours", autopar_options={"strategy": "zero3", "batch": "local"})

    assert_same_run(on_ranks(2, check)[0], on_ranks(2, train, Own, tmp_path / "stock")[0], "zero3")
    assert_same_state(*(transformers.LlamaModel.from_pretrained(tmp_path / x / "final") for x in ("ours", "stock")))
