"""`autoparallelize` with each of its options, `train_step`, `no_sync`, `get_plan` and `launch`."""

import datetime
import inspect
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from released import FILES, held, mlp, net, rows, run_on_ranks, same, same_gradients, same_step, tokens, twins
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import autopar
from autopar import errors

SLOW = FILES / "hardware-edited.json"


def same_loss(model, reference, batch):
    outputs = model(**batch), reference(**batch)
    for name in ("loss", "logits"):
        same(outputs[0][name], outputs[1][name], name)
    for output in outputs:
        output["loss"].backward()
    same_gradients(model, reference)


def the_model_stays_itself(folder):
    model, reference = net(blocks=1), net(blocks=1)
    with torch.no_grad():
        model.head.weight += dist.get_rank()  # the first rank's values win
    autopar.autoparallelize(model=model, mesh=None, example_inputs=tokens(), hardware="cpu")
    assert type(model) is type(reference) and list(model.state_dict()) == list(reference.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert isinstance(autopar.get_plan(model=model), autopar.Plan)
    same_loss(model, reference, tokens())


def strategies(folder):
    for name in ("auto", "dp", "zero1", "zero2", "zero3", "1d", "sp", "cp", "pipeline"):
        model, reference = twins(net(blocks=1), 2, strategy=name, hardware=SLOW)
        same_loss(model, reference, tokens())
        assert autopar.get_plan(model).wire_bytes > 0, name
        if name != "auto":
            assert held(model) == 1 if name in ("dp", "cp") else held(model) < 0.8, name


def meshes_and_inputs(folder):
    mesh = init_device_mesh("cpu", (2,))
    for given, inputs in ((mesh, (rows(),)), ((2,), None), (2, (rows(),))):
        model, reference = twins(mlp(), given, inputs, strategy=("1d",), device="cpu", compile=False, timeout=60)
        same_step(model, reference, rows())
        assert held(model) < 0.6

    model, reference = twins(mlp(), mesh, strategy="dp", outputs="sharded", timeout=datetime.timedelta(minutes=1))
    parts, x = distribute_tensor(rows(), mesh, [Shard(0)]).requires_grad_(), rows().requires_grad_()
    output = model(parts)
    assert isinstance(output, DTensor) and output.to_local().shape == (3, 4)
    output.full_tensor().sum().backward()
    reference(x).sum().backward()
    assert parts.grad.placements == (Shard(0),)
    same(parts.grad, x.grad)


def pins(folder):
    model, reference = twins(mlp(), (2,), strategy="dp", pins={"0.w*": [Shard(1)], "2.weight": [Replicate()]})
    same_step(model, reference, rows())
    assert (model[0].weight.placements, model[2].weight.placements) == ((Shard(1),), (Replicate(),))


def batches_and_outputs(folder):
    mine = slice(4, None) if dist.get_rank() else slice(4)
    model, reference = twins(net(blocks=0), strategy="dp", batch="per_rank")
    batch = tokens(count=5)
    actual, expected = model(**{name: x[mine] for name, x in batch.items()}), reference(**batch)
    same(actual["loss"], expected["loss"])
    same(actual["logits"], expected["logits"][mine])
    (actual["loss"] + expected["loss"]).backward()
    same_gradients(model, reference)

    for outputs in ("auto", "full"):
        model, reference = twins(net(blocks=0), strategy="1d", batch="global", outputs=outputs)
        same_loss(model, reference, tokens())
        assert (type(model(**tokens())["logits"]) is torch.Tensor) == (outputs == "full")


def memory_options(folder):
    batch, peaks = tokens(length=64), {}
    for recompute, limit in ((False, None), (True, "1GB"), ("auto", 230_000)):
        model, reference = twins(net(blocks=4), strategy="dp", recompute=recompute, memory_limit=limit)
        same_loss(model, reference, batch)
        peaks[recompute] = autopar.get_plan(model).peak_bytes
    assert peaks[True] <= peaks["auto"] <= 230_000 < peaks[False], peaks
    for offload in (False, True):
        same_step(*twins(mlp(), strategy="zero3", offload=offload), rows())


def steps_and_accumulation(folder):
    target = rows()[:, :4]
    for options in ({"strategy": "zero1"}, {"strategy": "pipeline", "microbatches": 3}):
        model, reference = twins(mlp(), **options)
        with autopar.no_sync(model=model):
            losses = [autopar.train_step(model, rows(0), loss_fn=F.mse_loss, target=target, loss_scale=4)]
        losses.append(autopar.train_step(model, rows(1), loss_fn=F.mse_loss, target=target))
        for step, scale in enumerate((4, 1)):
            expected = F.mse_loss(reference(rows(step)), target)
            (scale * expected).backward()
            same(losses[step], expected)
        same_gradients(model, reference)
    assert autopar.get_plan(model).stages.microbatches == 3


def plans_as_options(folder):
    plan = autopar.make_plan(mlp(), 2, (rows(),), strategy="1d")
    plan.save(path := f"{folder}/plan-{dist.get_rank()}.json")
    for given in (plan, path):
        model, reference = twins(mlp(), plan=given)
        same_step(model, reference, rows())
        assert {name: p.placements for name, p in model.named_parameters()} == plan.layouts and held(model) < 0.6


def refusals(folder):
    with pytest.raises(errors.OptionError, match="strategy"):
        autopar.autoparallelize(mlp(), strategy="none")
    with pytest.raises(errors.PlanError):
        autopar.autoparallelize(mlp(), 2, (rows(),), memory_limit=100)
    with pytest.raises(errors.RankError, match="per_rank"):
        autopar.autoparallelize(mlp(), strategy="dp")(rows(dist.get_rank()))
    with pytest.raises(autopar.AutoparError):
        autopar.get_plan(mlp())


def grids(folder):
    for mesh, strategy in (((2, 2), "2d"), ((1, 2, 2), "2.5d"), ((2, 2), ("zero3", "1d"))):
        model, reference = twins(mlp(), mesh, strategy=strategy)
        same_step(model, reference, rows())
        assert autopar.get_plan(model).mesh == mesh and held(model) < 0.35, strategy


def compiled(folder):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    same_loss(*twins(net(blocks=1), strategy="1d", compile=True), tokens())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


def launching(folder):
    assert autopar.launch(lambda a, b: a + b * dist.get_rank(), 2, 10, 5, timeout=60) == [10, 15]
    with pytest.raises(errors.RankError, match="did not finish"):
        autopar.launch(fn=lambda: time.sleep(60), ranks=1, timeout=0.2)


ALONE = [launching]
TWO_RANKS = [
    the_model_stays_itself,
    strategies,
    meshes_and_inputs,
    pins,
    batches_and_outputs,
    memory_options,
    steps_and_accumulation,
    plans_as_options,
    refusals,
]
FOUR_RANKS = [grids]

if __name__ == "__main__":
    launching(None)
    with tempfile.TemporaryDirectory() as folder:
        run_on_ranks(2, [*TWO_RANKS, compiled], folder)
        run_on_ranks(4, FOUR_RANKS, folder)
