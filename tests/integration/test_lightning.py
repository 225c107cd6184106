"""Our strategies for Lightning's Trainer and Fabric against the stock ones under DDP."""

import contextlib
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from harness import DEVICE, adamw, on_cuda, on_ranks, slow
from models import llama
from torch.utils.data import DataLoader, DistributedSampler
from trainers import assert_same_run, collate, examples, grid, outcome

import autopar
from autopar.integrations.lightning import FabricStrategy, Strategy


def loaders():
    """The first has a sampler of the script's own."""
    sampler = DistributedSampler(training := examples(15), seed=3)
    return DataLoader(training, 2, sampler=sampler, collate_fn=collate), DataLoader(examples(7), 2, collate_fn=collate)


def devices():
    return {"accelerator": DEVICE, "devices": dist.get_world_size()}


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.logged = llama(use_cache=False), []
        self.rows = torchmetrics.SumMetric()

    def training_step(self, batch, number):
        count = (batch["labels"][:, 1:] != -100).sum()
        share = count / self.all_gather(count).sum() * self.trainer.world_size
        self.log("loss", loss := self.net(**batch).loss * share, sync_dist=True)
        return loss

    def validation_step(self, batch, number):
        self.rows.update(len(batch["labels"]))
        self.log("rows", self.rows)
        self.log("held_out", self.net(**batch).loss, sync_dist=True, batch_size=len(batch["labels"]))

    def on_train_batch_end(self, *args):
        self.logged.append(("loss", self.trainer.callback_metrics["loss"].item()))

    def on_validation_end(self):
        self.logged += [(name, x.item()) for name, x in sorted(self.trainer.callback_metrics.items())]

    def on_save_checkpoint(self, checkpoint):
        self.logged.append(("checkpoint", self.current_epoch))

    def configure_optimizers(self):
        return [optimizer := adamw(self)], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(strategy, folder, resume, precision):
    module, saving = Module(), L.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = L.Trainer(
        **devices(),
        strategy=strategy,
        precision=precision,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[saving],
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, *loaders(), ckpt_path=resume and resume / "epoch=0.ckpt")
    trainer.validate(module, loaders()[1], ckpt_path=folder / "epoch=1.ckpt", verbose=False)
    assert not isinstance(strategy, Strategy) or not autopar.get_plan(module).breaks, autopar.get_plan(module).breaks
    return outcome(module.net, module.logged)


def weave(strategy, folder, resume, precision):
    fabric, log = L.Fabric(**devices(), strategy=strategy, precision=precision), []
    fabric.launch()
    with fabric.init_module():
        net = llama(use_cache=False)
    model, optimizer = fabric.setup(net, adamw(net))
    training, held_out = fabric.setup_dataloaders(*loaders())
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if resume:
        fabric.load(resume / "1.ckpt", state)
    while state["epoch"] < 2:
        for number, batch in enumerate(training):
            with fabric.no_backward_sync(model, enabled=number % 2 == 0):
                count = (batch["labels"][:, 1:] != -100).sum()
                loss = fabric.world_size * count / fabric.all_gather(count).sum() * model(**batch).loss
                fabric.backward(loss)
            log.append(("loss", fabric.all_reduce(loss.detach()).item()))
            if number % 2:
                log.append(("norm", fabric.clip_gradients(model, optimizer, max_norm=0.5).item()))
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            log += [("held_out", fabric.all_gather(model(**batch).loss).mean().item()) for batch in held_out]
        state["epoch"] += 1
        fabric.save(folder / f"{state['epoch']}.ckpt", state)
        log.append(("checkpoint", state["epoch"]))
    return outcome(net, log)


RUNS = {"trainer": (fit, Strategy), "fabric": (weave, FabricStrategy)}


def run(name, ranks, folder, options, resume=None, precision="32-true"):
    """`options` are ours, or the name of a stock strategy."""

    def on_rank():
        torch.manual_seed(0)
        function, kind = RUNS[name]
        if not isinstance(options, str):
            return function(kind(**options), folder, resume, precision)
        # Lightning builds DDP on a side stream and never waits for it, which the stand-in for CUDA takes for a fault.
        with mock.patch.object(torch.cuda, "stream", lambda _: contextlib.nullcontext()):
            return function(options, folder, resume, precision)

    return on_ranks(ranks, on_rank, timeout=300)[0]


@pytest.mark.parametrize(
    ("strategy", "ranks", "precision", "name"),
    [
        *(("zero3", 2, "32-true", name) for name in RUNS),
        *(case for name in RUNS for case in grid("32-true", name)),
        *(slow("zero3", 2, "bf16-mixed", name) for name in RUNS),
        *(on_cuda("zero3", 2, "16-mixed", name, is_slow=name == "fabric") for name in RUNS),
        *(on_cuda("1d", 2, "bf16-mixed", name, is_slow=True) for name in RUNS),
    ],
)
def test_a_run_is_the_stock_one_also_after_a_resume(name, strategy, ranks, precision, tmp_path):
    stock = run(name, ranks, tmp_path / "stock", "ddp", None, precision)
    options, tolerance = {"strategy": strategy}, 2e-4 if precision == "32-true" else 5e-2  # bf16 keeps 8 bits
    assert_same_run(run(name, ranks, tmp_path / "ours", options, None, precision), stock, strategy, tolerance)
    resumed = run(name, ranks, tmp_path / "resumed", options, tmp_path / "ours", precision)
    stock = run(name, ranks, tmp_path / "stock again", "ddp", tmp_path / "stock", precision)
    assert_same_run(resumed, stock, strategy, tolerance)


def test_an_empty_module_is_built_lazily_and_initialised_without_disturbing_the_scripts_draws():
    def check():
        (fabric := L.Fabric(**devices(), strategy=FabricStrategy(strategy="zero3"))).launch()
        torch.manual_seed(0)
        before = torch.get_rng_state()
        with fabric.init_module(empty_init=True):
            net = torch.nn.Linear(64, 64)
        assert "Deferred" in repr(net.weight)
        fabric.setup(net)
        assert net.weight.abs().max() <= 1 / 8 and net.weight.std().item() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)
        assert torch.equal(torch.get_rng_state(), before) and fabric.world_size == 2

    on_ranks(2, check)


def test_the_stock_strategies_name_the_line_to_write():
    def check():
        module = autopar.autoparallelize(Module())
        with pytest.raises(autopar.AutoparError, match=r"lightning\.Strategy"):
            L.Trainer(**devices(), strategy="ddp", logger=False, enable_checkpointing=False).fit(module, *loaders())
        (fabric := L.Fabric(**devices(), strategy="ddp")).launch()
        with pytest.raises(autopar.AutoparError, match=r"lightning\.FabricStrategy"):
            fabric.setup(module)

    on_ranks(2, check)
