"""`register_rule`, `check_rule`, each field of `Rule`, and `verify`."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from released import FILES, filled, held, mlp, rows, run_on_ranks, same_step, twins
from torch import nn
from torch.distributed.tensor import Shard

import autopar
from autopar import Rule, errors


def product(widths):
    """A new class each time, since a rule stays registered."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            widths.append(w.shape[1])
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad @ w.T, x.T @ grad

    return Product


class Layer(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.empty(shape))
        filled(self)

    def forward(self, x):
        return self.function(x, self.weight)


def lines_and_functions(folder):
    class Center(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x - x.mean(-1, keepdim=True)

        @staticmethod
        def backward(ctx, grad):
            return grad - grad.mean(-1, keepdim=True)

    x = torch.randn(5, 7)
    for rule in ("... _ -> ... _", "b !s -> b s", Rule(text="b _ -> b _", linear=((0,),))):
        autopar.register_rule(op=Center, rule=rule)
        autopar.check_rule(Center, x)
    autopar.register_rule(Center, "b s -> b s")
    with pytest.raises(errors.RuleError, match="splitting s"):
        autopar.check_rule(Center, x)

    @torch.library.custom_op("released::cube", mutates_args=())
    def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
        return scale * x**3

    cube.register_fake(lambda x, scale: torch.empty_like(x))
    cube.register_autograd(
        lambda ctx, grad: (3 * ctx.scale * ctx.x**2 * grad, None),
        setup_context=lambda ctx, inputs, output: vars(ctx).update(x=inputs[0], scale=inputs[1]),
    )
    seen = []
    autopar.register_rule(cube, lambda x, scale: seen.append((tuple(x.shape), x.dtype, scale)) or Rule("... -> ..."))
    autopar.check_rule(cube, x, scale=2.0)
    assert seen[0] == ((5, 7), torch.float32, 2.0)
    autopar.register_rule(torch.ops.released.cube.default, Rule("... -> ...", linear=((0,),)))
    with pytest.raises(errors.RuleError, match="pending sum"):
        autopar.check_rule(torch.ops.released.cube.default, x, 2.0)


def kinds_and_flops(folder):
    def seconds(**fields):
        autopar.register_rule(op := product([]), Rule("m k, k n -> m n", **fields))
        model, slow = Layer(op.apply, 8, 4), FILES / "hardware-edited.json"
        return autopar.make_plan(model, 1, (rows(),), hardware=slow).step_seconds

    assert seconds() < seconds(kind="matmul") == seconds(kind="matmul", flops=2 * 6 * 8 * 4) < seconds(flops=1e6)
    rule = Rule("a -> a", ((0,),), print, ("a",), {"a": (1, 0)}, "view", 3.0, True, True)
    assert (str(rule), rule.text, rule.linear, rule.local) == ("a -> a", "a -> a", ((0,),), print)
    assert (rule.ranged, rule.exchanges, rule.kind, rule.flops) == (("a",), {"a": (1, 0)}, "view", 3.0)
    assert rule.runs_empty and rule.summa and not dataclasses.replace(rule, summa=False).summa


def ramp(x, w, first=0):
    return x * w * (first + torch.arange(x.shape[1]))


def local_calls(folder):
    class Ramp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return ramp(x, w)

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return ramp(grad, w), ramp(grad, x).sum(0)

    places = set()

    def local(place, x, w):
        if not place.is_split("n"):
            return None
        places.add((place.offset("n"), place.size("n"), tuple(place.result_shapes[0]), place.device.type))
        return ramp, (x, w), {"first": place.offset("n")}

    autopar.register_rule(Ramp, "m n, n -> m n")
    with pytest.raises(errors.RuleError, match="splitting n"):
        autopar.check_rule(Ramp, rows(), torch.randn(8))
    autopar.register_rule(Ramp, Rule("m n, n -> m n", local=local, ranged=("n",)))
    autopar.check_rule(Ramp, rows(), torch.randn(8))
    places.clear()
    same_step(*twins(Layer(Ramp.apply, 8), (2,), pins={"weight": [Shard(0)]}), rows())
    assert (4 * dist.get_rank(), 4, (6, 4), "cpu") in places


def exchanges(folder):
    class Shift(torch.autograd.Function):
        """Adds each row's sum to the row, as a constant."""

        @staticmethod
        def forward(ctx, x, w):
            return x + w + x.sum(1, keepdim=True)

        @staticmethod
        def backward(ctx, grad):
            return grad, grad.sum(0)

    sizes = []

    def shift(x, w, group):
        sizes.append(group.size)
        return x + w + group.all_reduce(x.detach().sum(1)).wait()[:, None]

    def local(place, x, w):
        return (shift, (x, w, place.group("n")), {}) if place.is_split("n") else None

    autopar.register_rule(Shift, Rule("m n, n -> m n", local=local, exchanges={"n": (1, 0)}, kind="norm"))
    model, reference = twins(Layer(Shift.apply, 8), (2,), pins={"weight": [Shard(0)]})
    same_step(model, reference, rows())
    assert set(sizes) == {2} and held(model) == 0.5


def empty_parts(folder):
    """Three columns leave the last of four ranks none."""
    for runs_empty in (False, True):
        op = product(widths := [])
        autopar.register_rule(op, Rule("m k, k n -> m n", kind="matmul", runs_empty=runs_empty))
        same_step(*twins(Layer(op.apply, 8, 3), (4,), pins={"weight": [Shard(1)]}), rows())
        assert (0 in widths) == (runs_empty and dist.get_rank() == 3), widths


def summa(folder):
    for allowed in (False, True):
        autopar.register_rule(op := product([]), Rule("m k, k n -> m n", kind="matmul", summa=allowed))
        model, reference = twins(Layer(op.apply, 8, 4), (2, 2), strategy="2d")
        same_step(model, reference, rows())
        kinds = {collective.kind for collective in autopar.get_plan(model).collectives}
        assert ("broadcast" in kinds) == allowed and held(model) == 0.25, kinds


def verifying(folder):
    verdict = autopar.verify(build_model=mlp, mesh=2, example_inputs=(rows(),), strategy="1d", timeout=60)
    assert verdict and "matches" in str(verdict)


ALONE = [verifying]
TWO_RANKS = [lines_and_functions, kinds_and_flops, local_calls, exchanges]
FOUR_RANKS = [empty_parts, summa]

if __name__ == "__main__":
    verifying(None)
    run_on_ranks(2, TWO_RANKS, None)
    run_on_ranks(4, FOUR_RANKS, None)
