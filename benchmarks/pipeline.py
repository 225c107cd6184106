"""A pipeline of two stages beside one that is cut by hand, and its memory as the microbatches grow in number."""

import argparse
import dataclasses

import common
import torch
import torch.distributed as dist
from cases import Regime
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import autopar

CASE, MICROBATCHES = Regime(256, 1024, 8, 128), 4


def ours(model, microbatches):
    return common.Stepper(autopar.autoparallelize(model, strategy="pipeline", microbatches=microbatches))


class Half(torch.nn.Module):
    def __init__(self, model, first):
        super().__init__()
        body, middle = model.model, len(model.model.layers) // 2
        self.rotary, self.layers = body.rotary_emb, body.layers[:middle] if first else body.layers[middle:]
        self.start = body.embed_tokens if first else torch.nn.Identity()
        self.end = torch.nn.Identity() if first else torch.nn.Sequential(body.norm, model.lm_head)

    def forward(self, x):
        x = self.start(x)
        tables = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return self.end(x)


class ByHand(common.Contender):
    def __init__(self, model):
        super().__init__(Half(model, first=dist.get_rank() == 0))
        stage = PipelineStage(self.model, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, MICROBATCHES, lambda x, y: model.loss_function(x, y, x.shape[-1]))

    def step(self, batch):
        losses, inputs = [], [] if dist.get_rank() else [batch["input_ids"]]
        self.schedule.step(*inputs, target=batch["labels"], losses=losses, return_outputs=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 2 * torch.stack(losses).mean().detach() if losses else torch.zeros(())  # the race averages the ranks


def run():
    contenders = {"by hand": ByHand(CASE.model()), "ours": ours(CASE.model(), MICROBATCHES)}
    seconds, schedule = (
        common.race(contenders, CASE, steps=60),
        autopar.get_plan(contenders["ours"].model).stages.schedule,
    )
    cases = {count: dataclasses.replace(CASE, rows=2 * count) for count in (8, 16, 32)}
    return seconds, schedule, {n: common.peak_bytes(ours(case.model(), n), case.batch()) for n, case in cases.items()}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    seconds, schedule, peaks = common.launch(run, 2)[0]
    common.print_header(
        "1F1B, cut by hand, ms",
        f"`pipeline`, {schedule}, ms",
        *(f"Peak with {count} microbatches, MB" for count in peaks),
    )
    common.print_row(*(f"{1e3 * value:.0f}" for value in seconds.values()), *(f"{x / 1e6:.1f}" for x in peaks.values()))
