"""Each interception is switched off in turn, as a new release of torch might do, and autopar has to refuse."""

import concurrent.futures
import contextlib
import dis
import random
import re
import sys
import types
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint
from common import rows, small
from harness import Meter, on_ranks, pair, train_both
from models import Lambda
from torch import nn
from torch.distributed import distributed_c10d as c10d

import autopar
from autopar import _torch
from autopar._torch import functions
from autopar.capture import python_calls, self_check, tracer
from autopar.capture.python_state import bytecode, opcodes, recorder
from autopar.capture.python_state.watching import Watcher
from autopar.util.scopes import running_instead

patch = mock.patch.object


def ignored(*args, **kwargs):
    return contextlib.nullcontext()


def copy_of(function, **changes):
    """As if torch had renamed it, or now called another."""
    code = function.__code__.replace(**changes)
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def moved_hooks():
    hooks = _torch.saved_tensor_hooks

    def elsewhere():
        return (found := hooks()) and (types.SimpleNamespace(__module__="torch.elsewhere"), found[1])

    return patch(_torch.autograd, "saved_tensor_hooks", elsewhere)


def one_more_use():
    count = torch._C._storage_Use_Count
    return patch(torch._C, "_storage_Use_Count", lambda storage: count(storage) - 1)


def bypassing(*calls):
    intercept = python_calls.PythonCalls._intercept
    return patch(
        python_calls.PythonCalls,
        "_intercept",
        lambda self, func, *rest: NotImplemented if func in calls else intercept(self, func, *rest),
    )


def without_opcode(group, name):
    return patch(opcodes, group, getattr(opcodes, group) - {name})


def step_without_init_group(self, closure=None):
    with torch.no_grad():
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad)


def bypassed_dispatch():
    make = _torch.wrapper_tensor
    return patch(_torch, "wrapper_tensor", lambda cls, shape, like: make(cls.__base__, shape, like))


def missed_aliases():
    """What torch 2.14 did to an interception that was made for earlier versions."""
    if functions.APPLIES_IN_C:
        return patch(functions, "APPLIES_IN_C", False)
    return patch(torch.autograd.Function, "apply", vars(torch._C._FunctionBase)["apply"])


def renamed_collective():
    return patch(torch.distributed.distributed_c10d, "__all__", [])


def null_addresses():
    return patch(_torch.FakeTensorMode, "_allow_unsafe_data_ptr_access", property(bool, ignored), create=True)


FAULTS = [
    ("custom_functions", lambda: patch(_torch, "intercept_functions", ignored)),
    ("custom_functions", missed_aliases),
    ("checkpoints", moved_hooks),
    ("module_hooks", lambda: patch(nn.Module, "register_forward_hook", ignored)),
    ("module_hooks", lambda: patch(nn.Module, "register_full_backward_hook", ignored)),
    ("module_hooks", lambda: patch(nn.modules.module, "register_module_forward_hook", ignored)),
    ("gradient_hooks", lambda: patch(torch.Tensor, "register_post_accumulate_grad_hook", ignored)),
    ("backward_passes", lambda: patch(torch.autograd.Variable, "_execution_engine", EngineWithoutCallbacks())),
    ("backward_passes", lambda: patch(torch._C, "_will_engine_execute_node", lambda node: True)),
    ("backward_order", lambda: patch(_torch, "run_first", ignored)),
    ("last_uses", one_more_use),
    ("writes", lambda: patch(torch, "_lazy_clone", torch.Tensor.detach)),
    ("transforms", lambda: patch(torch._C, "_are_functorch_transforms_active", lambda: False)),
    ("subclass_dispatch", bypassed_dispatch),
    ("optimizers", lambda: patch(torch.optim.SGD, "step", step_without_init_group)),
    ("sparse_adam", lambda: patch(torch.optim.SparseAdam, "step", ignored)),
    ("truncated_normal", lambda: patch(nn.init, "trunc_normal_", lambda tensor, generator: tensor)),
    (
        "broadcast_loading",
        lambda: patch(
            loading := torch.distributed._state_dict_utils,
            "_distribute_tensors",
            copy_of(loading._distribute_tensors, co_name="renamed"),
        ),
    ),
    ("blocking_collectives", renamed_collective),
    ("unsplit_groups", lambda: patch(c10d, "_new_process_group_helper", c10d.get_rank)),
    ("compiled_callers", lambda: patch(torch._dynamo, "run", lambda function: function)),
    ("autocast_blocks", lambda: patch(_torch, "has_been_entered", lambda block: False)),
    ("operators", lambda: patch(nn.Module, "_call_impl", copy_of(nn.Module._call_impl, co_name="renamed"))),
    ("casts_and_draws", lambda: patch(tracer, "_is_random", lambda *call: False)),
    ("recorded_functions", lambda: patch(python_calls.PythonCalls, "call_function", lambda _, cls, run, x: run(x))),
    ("recorded_checkpoints", lambda: patch(python_calls, "CheckpointFunction", None)),
    ("tensor_methods", lambda: bypassing(torch.Tensor.register_hook)),
    ("tensor_methods", lambda: bypassing(torch.Tensor.requires_grad.__get__)),
    ("data_reads", lambda: bypassing(torch.Tensor.numpy)),
    ("uncapturable_calls", lambda: bypassing(torch.Tensor.data.__set__)),
    ("addresses", null_addresses),
    ("python_state", lambda: without_opcode("GLOBALS", "LOAD_GLOBAL")),
    ("python_state", lambda: without_opcode("CELLS", "LOAD_DEREF")),
    ("python_state", lambda: patch(Watcher, "_on_attribute", ignored)),
    ("python_state", lambda: patch(recorder, "_MODULE_DICTS", ())),
    ("replaced_code", lambda: patch(self_check, "running_instead", ignored)),
]


class EngineWithoutCallbacks:
    run_backward, queue_callback = torch.autograd.Variable._execution_engine.run_backward, ignored


@pytest.fixture(autouse=True)
def a_new_process():
    def forget():
        self_check.check_interceptions.cache_clear()
        bytecode.outline.cache_clear()

    forget()
    yield
    forget()


def test_each_probe_is_shown_a_fault():
    assert {name for name, _ in FAULTS} == {probe.__name__ for probe in self_check.PROBES}


@pytest.mark.parametrize(("name", "fault"), FAULTS, ids=[name for name, _ in FAULTS])
def test_an_interception_that_does_not_fire_is_refused(name, fault):
    claim = next(probe.__doc__ for probe in self_check.PROBES if probe.__name__ == name)
    with fault(), pytest.raises(autopar.AutoparError, match=re.escape(claim)) as caught:
        autopar.make_plan(small(), 2, rows(0))
    assert f"cannot work with torch {torch.__version__}" in str(caught.value)
    bytecode.outline.cache_clear()
    assert autopar.make_plan(small(), 2, rows(0), strategy="dp").wire_bytes > 0


@pytest.mark.parametrize("batch", ["global", "local"])
def test_one_ranks_fault_is_refused_on_all_and_leaves_the_model_alone(batch):
    def check():
        self_check.check_interceptions.cache_clear()
        model = small()
        fault = patch(_torch, "intercept_functions", ignored) if torch.distributed.get_rank() else ignored()
        with fault, pytest.raises(autopar.AutoparError, match=r"cannot work with torch .* custom autograd\.Function"):
            autopar.autoparallelize(model, batch=batch)
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())

    on_ranks(2, check)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta"), autopar.lazy_init]
)
def test_the_check_neither_sees_nor_disturbs_the_script(mode):
    heard, states = [], (torch.get_rng_state(), random.getstate())
    with (
        nn.modules.module.register_module_forward_hook(lambda *args: heard.append(args)),
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(lambda *args: heard.append(args)),
        Meter() as meter,
        mode(),
    ):
        self_check.check_interceptions()
        assert len(_torch.global_hooks()) == 1
    assert not heard and not meter.calls
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]


def test_a_capture_leaves_another_trace_function_running():
    scope, lines = {"scale": 2.0}, []

    def forward(model, x):
        x = model.net(x)
        return x * scope["scale"]

    def trace(frame, event, argument):
        if event == "line":
            lines.append(frame.f_lineno - forward.__code__.co_firstlineno)
        return trace if frame.f_code is forward.__code__ else None

    def check():
        model, reference = pair(lambda: Lambda(forward, net=small()), strategy="dp")
        sys.settrace(trace)
        model(*rows(0))
        assert sys.gettrace() is trace and lines == [1, 2] and not autopar.get_plan(model).breaks
        sys.settrace(None)
        scope["scale"] = 3.0  # and ours has still seen the read
        assert train_both(model, reference, rows, steps=1)[0] < 0.6

    on_ranks(2, check)


def test_a_replaced_function_stays_itself_on_other_threads():
    def function():
        return "own"

    with running_instead(function, lambda: "replaced"), concurrent.futures.ThreadPoolExecutor() as pool:
        assert (function(), pool.submit(function).result()) == ("replaced", "own")


def test_every_opcode_of_this_python_is_known():
    real = {name for name, code in dis.opmap.items() if code < 256 and not name.startswith("INSTRUMENTED")}
    assert real <= opcodes.KNOWN


def test_an_unknown_opcode_is_a_graph_break():
    def forward(model, x):
        try:
            return negated(model.net(x))
        except Exception:  # the break holds all the same
            return x

    def negated(x):
        return -x

    def check():
        with without_opcode("KNOWN", "UNARY_NEGATIVE"):
            model, reference = pair(lambda: Lambda(forward, net=small()), strategy="dp")
            assert train_both(model, reference, rows)[0] < 0.6
        ((_, reason),) = autopar.get_plan(model).breaks
        assert re.search(r"test_self_check\.py:\d+\) has the opcode UNARY_NEGATIVE of Python 3\.", reason)

    on_ranks(2, check)


def test_a_global_that_eval_reads_is_guarded():
    scope, formula = {"scale": 2.0}, compile("scale", "<formula>", "eval")

    def forward(model, x):
        return model.net(x) * eval(formula, scope)

    def check():
        model, reference = pair(lambda: Lambda(forward, net=small()), strategy="dp")
        for scope["scale"] in (2.0, 3.0):
            assert train_both(model, reference, rows, steps=1)[0] < 0.6

    on_ranks(2, check)
