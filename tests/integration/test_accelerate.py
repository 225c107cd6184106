"""Our Accelerator on several ranks against the stock one in one process."""

import accelerate
import pytest
import torch
from harness import DEVICE, adamw, on_cuda, on_ranks, slow
from models import llama
from torch.utils.data import DataLoader
from trainers import assert_same_run, collate, examples, outcome, resumed_part

import autopar
from autopar.integrations.accelerate import Accelerator


def train(kind, folder, rows, resume=None, precision="no", **options):
    """Two epochs, with a checkpoint between them."""
    torch.manual_seed(0)
    options |= {"mixed_precision": precision, "step_scheduler_with_optimizer": False}  # or it steps once for each rank
    accelerator = kind(cpu=DEVICE == "cpu", gradient_accumulation_steps=2, **options)
    model, log = llama(use_cache=False, num_hidden_layers=1), []
    optimizer = adamw(model)
    model, optimizer, training, held_out, schedule = accelerator.prepare(
        model,
        optimizer,
        DataLoader(examples(15), rows, shuffle=True, collate_fn=collate),
        DataLoader(examples(7), rows, collate_fn=collate),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )
    if resume:
        accelerator.load_state(resume)
    for epoch in range(bool(resume), 2):
        for batch in training:
            with accelerator.accumulate(model.train()):
                loss = model(**batch).loss
                if epoch:  # accelerate's recipe for a mean over the tokens of all ranks
                    count = (batch["labels"][:, 1:] != -100).sum()
                    loss = loss * count / accelerator.gather(count).sum() * accelerator.num_processes
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    log.append(("norm", accelerator.clip_grad_norm_(model.parameters(), 0.5).item()))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            log += [("loss", accelerator.gather(loss).mean().item()), ("rate", schedule.get_last_lr()[0])]
        for batch in held_out:
            with torch.no_grad():
                scores = accelerator.gather_for_metrics(model.eval()(**batch).logits[:, 0].logsumexp(-1))
            log += [("score", score) for score in scores.tolist()]
        if epoch == 0:
            accelerator.save_state(folder)
            log.append(("checkpoint", epoch))
    return outcome(accelerator.unwrap_model(model), log)


@pytest.mark.parametrize(
    ("strategy", "resumes_on", "precision"),
    [
        ("zero3", 1, "no"),
        slow("auto", 4, "no"),
        slow("1d", 2, "no"),
        slow("zero3", 2, "bf16"),
        on_cuda("zero3", 1, "fp16"),
        on_cuda("1d", 2, "bf16", is_slow=True),
    ],
)
def test_a_run_is_the_stock_one_also_after_a_resume_on_other_ranks(strategy, resumes_on, precision, tmp_path):
    def ours(ranks, resume=None):
        options = {"autopar_options": {"strategy": strategy}, "precision": precision}
        return on_ranks(ranks, lambda: train(Accelerator, tmp_path / "ours", 4 // ranks, resume, **options))[-1]

    (stock,) = on_ranks(1, train, accelerate.Accelerator, tmp_path / "stock", 4, None, precision)
    tolerance = 2e-4 if precision == "no" else 5e-2  # bf16 keeps 8 bits
    assert_same_run(ours(2), stock, strategy, tolerance)
    assert_same_run(ours(resumes_on, tmp_path / "ours"), resumed_part(stock), "auto", tolerance)


@pytest.mark.parametrize("strategy", [slow("dp"), "zero3", on_cuda("zero3", is_slow=True)])
def test_with_local_batches_a_run_is_the_stock_one_under_ddp(strategy, tmp_path):
    options = {"autopar_options": {"strategy": strategy, "batch": "local"}}
    for resume in (None, tmp_path / "ours", tmp_path / "stock"):  # on several ranks, a resume shuffles anew
        stock = on_ranks(2, train, accelerate.Accelerator, tmp_path / "stock", 2, resume and tmp_path / "stock")[0]
        ours = on_ranks(2, lambda resume=resume: train(Accelerator, tmp_path / "ours", 2, resume, **options))[0]
        assert_same_run(ours, stock, "auto")
        assert ours["held"] / stock["held"] == pytest.approx(1 if strategy == "dp" else 0.5, abs=0.05)


def test_the_stock_accelerator_names_the_line_to_write():
    def check():
        with pytest.raises(autopar.AutoparError, match=r"autopar\.integrations\.accelerate\.Accelerator"):
            accelerate.Accelerator(cpu=DEVICE == "cpu").prepare(autopar.autoparallelize(llama()))

    on_ranks(2, check)
