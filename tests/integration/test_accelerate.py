"""Our Accelerator against the stock one under DDP."""

import contextlib

import accelerate
import pytest
import torch
from harness import DEVICE, adamw, assert_same_state, on_cuda, on_ranks, slow
from models import llama
from torch.utils.data import DataLoader
from trainers import Examples, assert_same_log, assert_same_run, collate, examples, grid, outcome

import autopar
from autopar.integrations.accelerate import Accelerator


def train(kind, folder, resume=None, precision="no", **options):
    """Two epochs, with a checkpoint between them."""
    torch.manual_seed(0)
    accelerator = kind(cpu=DEVICE == "cpu", gradient_accumulation_steps=2, mixed_precision=precision, **options)
    model, log = llama(use_cache=False), []
    optimizer = adamw(model)
    model, optimizer, training, held_out, schedule = accelerator.prepare(
        model,
        optimizer,
        DataLoader(rows := Examples(15), 2, shuffle=True, collate_fn=collate),
        DataLoader(examples(7), 2, collate_fn=collate),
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
                output = model.eval()(**batch)
            for name, x in (("score", output.logits[:, 0].logsumexp(-1)), ("held out", output.loss.repeat(2))):
                log += [(name, each) for each in accelerator.gather_for_metrics(x).tolist()]
        if epoch == 0:
            accelerator.save_state(folder)
            log.append(("checkpoint", epoch))
    return outcome(accelerator.unwrap_model(model), log) | {"read": rows.read}


@pytest.mark.parametrize(
    ("strategy", "ranks", "precision"),
    [
        ("zero3", 2, "no"),
        *grid("no"),
        slow("zero3", 2, "bf16"),
        on_cuda("zero3", 2, "fp16"),
        on_cuda("1d", 2, "bf16", is_slow=True),
    ],
)
def test_a_run_is_the_stock_one_also_after_a_resume(strategy, ranks, precision, tmp_path):
    def run(kind, name, resume, **options):
        return on_ranks(ranks, lambda: train(kind, tmp_path / name, resume, precision, **options), timeout=300)[0]

    tolerance = 2e-4 if precision == "no" else 5e-2  # bf16 keeps 8 bits
    for resumes in (False, True):  # each from the other's files
        stock = run(accelerate.Accelerator, f"stock {resumes}", resumes and tmp_path / "ours False")
        options = {"autopar_options": {"strategy": strategy}}
        ours = run(Accelerator, f"ours {resumes}", resumes and tmp_path / "stock False", **options)
        assert_same_run(ours, stock, strategy, tolerance)
        assert ours["read"] == stock["read"]  # only its own samples


def denoise(kind, folder, alone, **options):
    """Trains with an average of the weights. The first rank samples from that, and saves by a hook of its own."""
    import diffusers

    torch.manual_seed(0)
    accelerator = kind(cpu=DEVICE == "cpu", **options)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "add_attention": False}
    net = diffusers.UNet2DModel(4, 1, 1, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    net, optimizer = accelerator.prepare(net, adamw(net))
    average, log = diffusers.training_utils.EMAModel(net.parameters(), decay=0.5), []
    torch.manual_seed(accelerator.process_index)

    def save(models, weights, output):
        if accelerator.is_main_process:
            accelerator.unwrap_model(models[0]).save_pretrained(f"{output}/unet")

    accelerator.register_save_state_pre_hook(save)
    for _ in range(3):
        images, noise = torch.randn(2, 2, 1, 4, 4, device=accelerator.device)
        times = torch.randint(10, (2,), device=accelerator.device)
        accelerator.backward(loss := (net(images + noise, times).sample - noise).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        average.step(net.parameters())
        log.append(("loss", accelerator.gather(loss).mean().item()))
        with alone(net) as is_whole:
            if accelerator.is_main_process:
                average.store(net.parameters())
                average.copy_to(net.parameters())
                log.append(("sample", accelerator.unwrap_model(net)(torch.randn_like(noise), 3).sample.sum().item()))
                average.restore(net.parameters())
        if accelerator.is_main_process or not is_whole:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return log, diffusers.UNet2DModel.from_pretrained(folder / "unet")


@pytest.mark.parametrize("strategy", ["auto", slow("zero3"), slow("1d")])
def test_one_rank_samples_from_an_average_and_saves(strategy, tmp_path):
    def as_it_is(net):
        return contextlib.nullcontext(True)

    alone, options = as_it_is if strategy == "auto" else autopar.unsharded, {"autopar_options": {"strategy": strategy}}
    stock = on_ranks(2, denoise, accelerate.Accelerator, tmp_path / "stock", as_it_is)[0]
    ours = on_ranks(2, lambda: denoise(Accelerator, tmp_path / "ours", alone, **options))[0]
    assert_same_log(ours[0], stock[0])
    assert_same_state(ours[1], stock[1])


def test_ddps_settings_are_honoured_or_refused():
    def check():
        def with_ddp(**settings):
            return Accelerator(
                cpu=DEVICE == "cpu", kwargs_handlers=[accelerate.DistributedDataParallelKwargs(**settings)]
            )

        with pytest.raises(autopar.AutoparError, match="cannot honour its setting comm_hook"):
            with_ddp(comm_hook=accelerate.DDPCommunicationHookType.FP16)
        accelerator = with_ddp(broadcast_buffers=False, find_unused_parameters=True)
        norm = accelerator.prepare(torch.nn.BatchNorm1d(1, momentum=0.5))
        for _ in range(2):
            norm(torch.full((2, 1), 4.0 * accelerator.process_index)).sum().backward()
        return norm.running_mean.item()

    assert on_ranks(2, check) == [0, 3]


def test_the_stock_accelerator_names_the_line_to_write():
    def check():
        with pytest.raises(autopar.AutoparError, match=r"autopar\.integrations\.accelerate\.Accelerator"):
            accelerate.Accelerator(cpu=DEVICE == "cpu").prepare(autopar.autoparallelize(llama()))

    on_ranks(2, check)
