"""Writes small models as Python source, from the ways in which ordinary code can tell a capture from a real call.

A snippet has up to four parts, split by `---`: top-level code, lines of `__init__`, lines of `forward`, and lines of
`tick`, which the script runs between calls. `@` becomes the snippet's number, and `C` a constant.
"""

import contextlib
import io
import logging
import random
import re
import textwrap

import numpy as np
import torch
from harness import assert_close, assert_same_gradients, assert_same_state

import autopar

TEMPLATE = """
import collections, contextvars, copy, ctypes, dataclasses, enum, functools, logging, multiprocessing, numbers, queue
import random, sys, threading, types
from random import uniform
import numpy as np, torch, torch.nn.functional as F
from torch import nn

LOG, LOGGER = [], logging.getLogger("generated")
class Task(enum.Enum):
    FIRST, SECOND = 1, 2
class Mode:
    def __init__(self, rate): self.rate = rate
SLOW, FAST = Mode(0.5), Mode(0.5)
{top}

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer, self.index = nn.Linear(4, 4), index
{init}

    def forward(self, h, x, k, alpha, task, name, mode):
        h = self.layer(h).tanh()
{forward}
        return h

    def tick(self, step):
        pass
{tick}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range({blocks})))

    def forward(self, x, *rest):
        h = x + 0
        for block in self.blocks:
            h = block(h, x, *rest)
        return {result}
"""
RESULTS = [
    "h",
    "h",
    "h.t()",
    "h, h[:, 1:]",
    "h, x[:, :2]",
    "{'h': h, 'rows': f'{h.shape[0]} rows'}",
    "h, x.contiguous()",
]


def function(forward, backward, prefix=""):
    source = f"class Fn@(torch.autograd.Function):\n    @@staticmethod\n    def forward(ctx, x{forward}\n"
    return textwrap.indent(f"{source}    @@staticmethod\n    def backward(ctx, {backward}", prefix)


def in_forward(code, init="", tick="", top=""):
    return "---".join((top, init, code, tick))


def hooked(hook, before=""):
    return in_forward(f"{before}\nif h.requires_grad: h.register_hook({hook})")


def state(init, read, write, top=""):
    return in_forward(f"h = h * {read}", init, f"value = C + step // 2 * 0.25\n{write}", top)


SNIPPETS = {
    "hook with a float": hooked("lambda g: -alpha * g"),
    "hook with a size": hooked("lambda g: g / rows@", "rows@ = h.shape[0]"),
    "hook with an input": hooked("lambda g: g * x.abs()"),
    "hook with a constant": hooked("lambda g: g * C"),
    "hook with a default": hooked("lambda g, s=h.detach(): g * s"),
    "hook with a partial": hooked("functools.partial(torch.mul, other=k)"),
    "hook that logs": hooked("lambda g: LOG.append(self.index)"),
    "hook with a list": hooked("lambda g: seen@.append(1) or g * len(seen@)", "seen@ = []"),
    "hook with a name": hooked("lambda g: g * len(name)"),
    "hook that reads state": in_forward(
        "if h.requires_grad: h.register_hook(lambda g: g * self.s@)", "self.s@ = C", "self.s@ = C + step"
    ),
    "function with a float": in_forward(
        "h = Fn@.apply(h, alpha)", top=function(", a): ctx.a = a; return x.clone()", "g): return g * -ctx.a, None")
    ),
    "function in forward": in_forward(
        function("): return x * 2", "g): return g * self.scale@") + "\nh = Fn@.apply(h)", "self.scale@ = C + index"
    ),
    "function over a float": in_forward(function("): return x * 2", "g): return g * alpha") + "\nh = Fn@.apply(h)"),
    "function over a tensor": in_forward(
        "y@ = h.detach()\n" + function("): return x * 2", "g): return g * y@") + "\nh = Fn@.apply(h)"
    ),
    "function that counts": in_forward(
        "h = Fn@.apply(h)", top=function("): LOG.append('f'); return x * C", "g): return g * C")
    ),
    "backward that counts": in_forward(
        "h = Fn@.apply(h)", top=function("): return x * C", "g): LOG.append('b'); return g * C")
    ),
    "backward that prints": in_forward(
        "h = Fn@.apply(h)", top=function("): print('f'); return x * C", "g): print('b'); return g * C")
    ),
    "backward with a global": in_forward(
        "h = Fn@.apply(h)",
        tick="global ON@; ON@ = step > 1",
        top="ON@ = False\n" + function("): return x * C", "g): return g - g.mean(0) if ON@ else g"),
    ),
    "backward with None": in_forward(
        "h = Fn@.apply(h)[0]",
        top=function(
            "): ctx.set_materialize_grads(False); return x * 2, x * 3",
            "a, b): return a - a.mean(0) if b is None else a * 2 + b * 3",
        ),
    ),
    "function with a stash": in_forward(
        "h = Fn@.apply(h, Mode(0))",
        top=function(", m): ctx.m = m; return x * 2", "g): ctx.m.rate += 1; return g * ctx.m.rate, None"),
    ),
    "enum": in_forward("h = h * C if task is Task.FIRST else h + C"),
    "enum by match": in_forward("match task:\n    case Task.FIRST: h = h * C\n    case _: h = h - C"),
    "object by identity": in_forward("h = h * C if mode is SLOW else h + mode.rate"),
    "object as a key": in_forward("h = h * self.rates@.get(mode, C)", "self.rates@ = {FAST: 3.0}"),
    "isinstance": in_forward("h = h * C if isinstance(k, int) and k > 4 else h"),
    "isinstance of a size": in_forward("h = h * C if isinstance(h.shape[0], numbers.Integral) else h"),
    "isinstance of a float": in_forward("h = h * alpha if isinstance(alpha, float) else h"),
    "type": in_forward("h = h * C if type(k) is int and k > 4 else h"),
    "type of a tensor": in_forward("h = h * C if type(h) is torch.Tensor else h"),
    "match of a class": in_forward("match k:\n    case int(): h = h * k\n    case _: h = -h"),
    "str": in_forward("h = h * C if str(k) in ('5', '6') else h"),
    "format": in_forward("h = h * self.table@.get(f'{h.shape[0]}x', 1.0)", "self.table@ = {'5x': C, '6x': 2.0}"),
    "percent": in_forward("h = h * len('%s %.1f' % (k * 2, alpha * 9)) / 8"),
    "string": in_forward("h = h * C if name.endswith('1') else h"),
    "message": in_forward("torch._assert(h.ndim == 2, f'got {h.shape}')"),
    "repr of a tensor": in_forward("h = h * C if repr(x).startswith('tensor') else h"),
    "tensor's attribute": state(
        "self.layer.weight.m@ = C", "getattr(self.layer.weight, 'm@', 1.0)", "self.layer.weight.m@ = value"
    ),
    "later attribute": in_forward(
        "h = h * getattr(self.layer.bias, 'm@', 1.0)", tick="if step == 2: self.layer.bias.m@ = C"
    ),
    "input's attribute": in_forward("h = h * getattr(x, 'weight', 1.0)"),
    "setting an attribute": in_forward(
        "self.layer.weight.calls@ = getattr(self.layer.weight, 'calls@', 0) + 1\nh = h * self.layer.weight.calls@"
    ),
    "grad": in_forward("h = h if self.layer.bias.grad is None else h + self.layer.bias.grad"),
    "grad_fn": in_forward("h = h * C if h.grad_fn is not None else h"),
    "is_leaf": in_forward("h = h * C if h.is_leaf else h"),
    "version": in_forward("y = h.clone(); before = y._version; y.add_(1); h = h * (y._version - before)"),
    "is_contiguous": in_forward("h = h * C if x.is_contiguous() else h"),
    "contiguous and a write": in_forward("y = x.contiguous(); y[:, 0] = C; h = h + y"),
    "reshape and a write": in_forward("y = x.reshape(-1); y[0] = C; h = h + y.view(-1, 4)"),
    "zero_": in_forward("h = h + self.other@(h).zero_()", "self.other@ = nn.Linear(4, 4)"),
    "buffers that overlap": in_forward(
        "self.a@.add_(C); h = h + self.b@",
        "self.register_buffer('a@', torch.ones(6)); self.register_buffer('b@', self.a@[2:])",
    ),
    "view of a weight": in_forward("h = h + self.row@", "self.row@ = self.layer.weight.detach()[1]"),
    "input that is held": in_forward(
        "h = h * C if x is self.last@ else h", "self.last@ = None", "self.last@ = self.upcoming if step % 2 else None"
    ),
    "seed": in_forward("torch.manual_seed(7); h = h @@ torch.randn(4, 4)"),
    "seed for a child": in_forward(
        "torch.manual_seed(7); h = self.drop@(h)", "self.drop@ = nn.Sequential(nn.Linear(4, 4), nn.Dropout())"
    ),
    "fork_rng": in_forward(
        "with torch.random.fork_rng(devices=[]):\n    torch.manual_seed(k)\n    h = h * torch.rand(4)"
    ),
    "restored state": in_forward(
        "s = torch.get_rng_state(); a = torch.rand(4); torch.set_rng_state(s); h = h + a - torch.rand(4)"
    ),
    "own generator": in_forward("h = h * torch.rand(4, generator=torch.Generator().manual_seed(k))"),
    "random": in_forward("h = h * random.random()"),
    "random by name": in_forward("h = h * uniform(1, 2)"),
    "numpy's random": in_forward("h = h * float(np.random.rand())"),
    "numpy's generator": in_forward("h = h * float(np.random.default_rng(k).random())"),
    "print": in_forward("print('block', self.index)"),
    "print of a size": in_forward("print(h.shape, k, file=sys.stdout, flush=True)"),
    "print of a value": in_forward("print(f'{h.mean():.2f}')"),
    "print once": in_forward("say@('once')", top="@@functools.cache\ndef say@(text): print(text)"),
    "log": in_forward("LOGGER.warning('rows %d', h.shape[0])"),
    "log at a level": in_forward("LOGGER.info(f'{k} in {self.index}')", tick="LOGGER.setLevel(20 if step > 2 else 30)"),
    "queue": in_forward("self.q@.put(k)", "self.q@ = queue.Queue()", "LOG.append(self.q@.qsize())"),
    "file that is written": in_forward(
        "with (FOLDER / 'log').open('a') as f: f.write('x')",
        "(FOLDER / 'log').write_text('')",
        "LOG.append((FOLDER / 'log').read_text())",
    ),
    "cached tensor": in_forward(
        "h = h + table@(4)", top="@@functools.lru_cache\ndef table@(n): return torch.arange(n) * C"
    ),
    "returned closure": in_forward(
        "self.later@ = lambda: h.sum()", "self.later@ = lambda: torch.zeros(())", "LOG.append(self.later@().detach())"
    ),
    "kept set": in_forward(
        "self.seen@ = {self.index}", "self.seen@ = set()", "LOG.append(len(self.seen@)); self.seen@.add(-step)"
    ),
    "counter": in_forward("self.n@ += 1; h = h * (self.n@ % 3)", "self.n@ = 0"),
    "logging_utils": state(
        "self.s@ = S@()",
        "self.s@.value",
        "self.s@.value = value",
        "class S@:\n    __module__ = 'logging_utils'\n    value = C",
    ),
    "torch.utils": state(
        "self.s@ = torch.utils.data.Dataset(); self.s@.value = C", "self.s@.value", "self.s@.value = value"
    ),
    "copy": state("self.s@ = Mode(C)", "copy.copy(self.s@).rate", "self.s@.rate = value"),
    "deepcopy": state("self.s@ = Mode([C])", "copy.deepcopy(self.s@).rate[0]", "self.s@.rate[0] = value"),
    "file": state(
        "(FOLDER / '@').write_text('C')", "float((FOLDER / '@').read_text())", "(FOLDER / '@').write_text(str(value))"
    ),
    "shared value": state("self.s@ = multiprocessing.Value('d', C)", "self.s@.value", "self.s@.value = value"),
    "ctypes": state("self.s@ = ctypes.c_double(C)", "self.s@.value", "self.s@.value = value"),
    "array": state("self.s@ = np.array([C])", "float(self.s@[0])", "self.s@[0] = value"),
    "deque": state("self.s@ = collections.deque([C], 2)", "self.s@[-1]", "self.s@.append(value)"),
    "context variable": state("", "V@.get()", "V@.set(value)", "V@ = contextvars.ContextVar('v', default=C)"),
    "thread-local": state("L@.value = C", "L@.value", "L@.value = value", "L@ = threading.local()"),
    "class attribute": state("type(self).s@ = C", "self.s@", "type(self).s@ = value"),
}


def write(seed):
    """The source, and the names of its snippets. The first seeds have one each."""
    draw = random.Random(seed)
    names = [[*SNIPPETS][seed]] if seed < len(SNIPPETS) else draw.sample([*SNIPPETS], draw.choice((1, 2, 2, 3)))
    parts = [[], [], [], []]
    for number, name in enumerate(names):
        text = re.sub(r"@@|@", lambda found, number=number: "@" if found[0] == "@@" else str(number), SNIPPETS[name])
        text = re.sub(r"\bC\b", str(draw.choice((0.25, 0.75, 1.5))), text)
        for part, code, indent in zip(parts, text.split("---"), (0, 8, 8, 8), strict=True):
            part.append(textwrap.indent(code, " " * indent))
    filled = dict(zip(("top", "init", "forward", "tick"), map("\n".join, parts), strict=True))
    return TEMPLATE.format(**filled, blocks=draw.choice((1, 1, 2, 4)), result=draw.choice(RESULTS)), names


def calls(seed, scope):
    """Each call's arguments. A few of them change, and some values come back."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    choices = {
        "rows": [4, 6, 5, 4, 7],
        "k": [3, 4, 5, 3, 6],
        "alpha": [0.1, 0.2, 0.7, 1.2, 0.3],
        "task": [*scope["Task"]] * 3,
        "name": ["run 0", "run 1", "run 22", "run 1", "run 0"],
        "mode": [scope["FAST"], scope["SLOW"], scope["Mode"](0.5), scope["SLOW"], scope["FAST"]],
        "layout": ["dense", "slice", "transposed", "dense", "slice"],
    }
    changing = {name for name in choices if seed < len(SNIPPETS) or draw.random() < 0.5}
    for step in range(5):
        rows, *rest, layout = (values[step * (name in changing)] for name, values in choices.items())
        data = torch.randn(rows, 8, generator=generator)
        x = {
            "dense": data[:, :4].clone(),
            "slice": data[:, ::2],
            "transposed": data[:, :4].t().clone().contiguous().t(),
        }[layout]
        if step == 3:
            x.weight = 2.0
        yield data, (x, *rest)


class _ToStdout(logging.Handler):
    def emit(self, record):
        print(record.getMessage(), record.funcName)


def run(seed, folder, wrap):
    """Trains the model of that seed. Returns it, and all that the script has seen."""
    folder.mkdir(parents=True, exist_ok=True)
    scope = {"__name__": "generated", "FOLDER": folder}
    exec(compile(write(seed)[0], f"<program {seed}>", "exec"), scope)
    scope["LOGGER"].handlers[:], scope["LOGGER"].propagate = [_ToStdout()], False
    torch.manual_seed(seed)
    model, seen = wrap(scope["Model"]()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step, (data, args) in enumerate(calls(seed, scope)):
        random.seed(step), np.random.seed(step), torch.manual_seed(step)
        for block in model.blocks:
            block.upcoming = args[0]
            block.tick(step)
        with contextlib.redirect_stdout(io.StringIO()) as printed, torch.set_grad_enabled(step != 2 or seed % 4 > 0):
            result = model(*args)
            h, *others = (
                result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
            )
            if h.requires_grad:
                optimizer.zero_grad()
                (h * torch.linspace(-1, 1, h.numel()).view(h.shape)).sum().backward()
                optimizer.step()
        shared = [torch.is_tensor(x) and [x.data_ptr() - y.data_ptr() in (0, 4) for y in (h, args[0])] for x in others]
        tensors = [x.detach().clone() if torch.is_tensor(x) else x for x in (h, *others, data, args[0], *scope["LOG"])]
        lines = sorted(printed.getvalue().split("\n"), key="once".__ne__)  # a capture prints such a line at once
        seen.append([*tensors, h.stride(), shared, lines, random.random(), np.random.rand()])
    return model, seen


def check(seed, folder, **options):
    """Returns whether the model has run as one graph."""
    reference, expected = run(seed, folder, lambda model: model)
    model, actual = run(seed, folder, lambda model: autopar.autoparallelize(model, **options))
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert len(ours) == len(theirs), f"step {step} has logged {ours[3:]}, and not {theirs[3:]}"
        for a, b in zip(ours, theirs, strict=True):
            if torch.is_tensor(b):
                assert_close(a, b, f"step {step}", 1e-3)
            else:
                assert a == b, f"step {step}: {a!r} is not {b!r}"
    assert_same_gradients(model, reference, floor=1e-3)
    assert_same_state(model, reference)
    return not autopar.get_plan(model).breaks
