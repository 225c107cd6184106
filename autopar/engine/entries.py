"""What a wrapped model gets in place of its own methods. Its class is left alone."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import types
from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn
from torch.jit import ScriptModule

from autopar import _torch
from autopar.capture.python_state.reads import ABSENT, StandIn
from autopar.engine.state import Forward
from autopar.errors import OptionError
from autopar.state.hooks import install_state_hooks, without_state_hooks
from autopar.state.pretrained import save_pretrained
from autopar.state.whole import is_sharded

NO_PICKLING = "A sharded model cannot be pickled. Use autopar.save, or pickle it inside autopar.unsharded(model)."


class CallHandler(Protocol):
    """What the wrapped methods ask of the model's Engine."""

    @property
    def is_within_a_call(self) -> bool: ...
    @property
    def joins_rows(self) -> bool: ...
    def call(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]
    ) -> object: ...
    def generating(self) -> contextlib.AbstractContextManager[None]: ...
    def no_sync(self) -> contextlib.AbstractContextManager[None]: ...


class _Method(StandIn):
    """Wraps a method of a module. A deep copy wraps the copy's own."""

    def __init__(self, engine: CallHandler, module: nn.Module, name: str, own: object) -> None:
        """`own` is what the module has under that name in place of its class's method, if anything."""
        self.engine, self.module, self.__name__, self._own = engine, module, name, own

    @staticmethod
    def own_method(module: nn.Module, name: str) -> object:
        is_plain = isinstance(inspect.getattr_static(module, name), types.FunctionType | types.MethodDescriptorType)
        is_inherited = is_plain and name not in vars(module)
        return None if is_inherited else getattr(module, name)

    @property
    def own(self) -> Any:
        return ABSENT if self._own is None else self._own

    @property
    def __wrapped__(self) -> Any:
        """The class's method is looked up in each call, since a script may patch it."""
        return getattr(type(self.module), self.__name__).__get__(self.module) if self._own is None else self._own

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return type(self)(*copy.deepcopy((self.engine, self.module, self.__name__, self._own), memo))


class ForwardEntry(_Method):
    """A module's `forward`. `torch.compile` leaves it alone."""

    @_torch.outside_compile
    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.engine.call(self.module, self.__wrapped__, args, kwargs)

    def step_aside(self, attributes: dict[str, object]) -> None:
        """Give the module, whose `vars` these are, the `forward` that it had."""
        if self._own is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self._own


class _Generate(_Method):
    """A model's `generate`: a loop of calls that feeds each one's outputs to the next."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        engine = self.engine
        if engine.is_within_a_call:
            return self.__wrapped__(*args, **kwargs)
        if engine.joins_rows and "synced_gpus" in inspect.signature(self.__wrapped__).parameters:
            # A rank whose own sequences have ended must go on calling the model, for the others' collectives.
            kwargs["synced_gpus"] = True
        with engine.generating():
            return self.__wrapped__(*args, **kwargs)


class _SavePretrained(_Method):
    """The `save_pretrained` of transformers, peft and diffusers, which expects plain tensors."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        return save_pretrained(self.module, self.__wrapped__, args, kwargs)


class _GetState(_Method):
    """A module's `__getstate__`."""

    def __call__(self) -> object:
        return _State(state) if type(state := self.__wrapped__()) is dict else state


class _State(dict[str, Any]):
    """A module's attributes. A copy gets them all, and a pickle those of the plain module."""

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return {name: copy.deepcopy(value, memo) for name, value in self.items()}

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        if is_sharded([*self["_parameters"].values()]):
            raise OptionError(NO_PICKLING)
        plain = {name: x.own if isinstance(x, StandIn) else x for name, x in self.items() if name != "_autopar"}
        ours = _NoSecondWrapper | _Alias
        plain = {name: x for name, x in plain.items() if x is not ABSENT and not isinstance(x, ours)}
        return dict, (), None, None, iter(without_state_hooks(plain).items())


class _Alias:
    """The base of the class of a model's `.module`."""


class _NoSync(StandIn):
    """`model.no_sync()`, as DDP has it."""

    own = ABSENT

    def __init__(self, engine: CallHandler) -> None:
        self._engine = engine

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.no_sync()


class _NoSecondWrapper:
    """Set on the attributes that DDP and Accelerate read before they wrap a model, so that they raise instead."""

    def __bool__(self) -> object:
        raise OptionError(
            "This model is parallel already. Remove DistributedDataParallel, or in place of a stock trainer write:\n"
            "  for transformers: autopar.integrations.hf.Trainer(...)\n"
            "  for trl and other subclasses: autopar.integrations.hf.parallel(SFTTrainer)(...)\n"
            "  for accelerate: autopar.integrations.accelerate.Accelerator(...)\n"
            "  for Lightning: Trainer(strategy=autopar.integrations.lightning.Strategy())\n"
            "  for Fabric: Fabric(strategy=autopar.integrations.lightning.FabricStrategy())"
        )

    __iter__ = __bool__


_METHODS = {"generate": _Generate, "save_pretrained": _SavePretrained, "__getstate__": _GetState}


def install_entries(model: nn.Module, engine: CallHandler) -> None:
    """Any submodule that has parameters can be called by itself."""
    for name in ("_ddp_params_and_buffers_to_ignore", "_is_accelerate_prepared"):
        vars(model)[name] = _NoSecondWrapper()
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = _NoSync(engine)
    for module in model.modules():
        if "_autopar" in vars(module):  # it may be the copy of a submodule
            vars(module)["_autopar"].engine = engine
        elif module is model or (any(True for _ in module.parameters()) and not isinstance(module, ScriptModule)):
            _install_entry(module, engine)
            install_state_hooks(module)
            for name, method in _METHODS.items():
                if callable(getattr(type(module), name, None)):
                    vars(module)[name] = method(engine, module, name, ForwardEntry.own_method(module, name))


def _install_entry(module: nn.Module, engine: CallHandler) -> None:
    entry = ForwardEntry(engine, module, "forward", ForwardEntry.own_method(module, "forward"))
    vars(module).update(_autopar=entry, forward=entry)


def cover_patches(model: nn.Module) -> None:
    """Where something has replaced a module's `forward` since wrapping, make the replacement a part of the graph."""
    for module in model.modules():
        if (entry := vars(module).get("_autopar")) and vars(module).get("forward") is not entry:
            _install_entry(module, entry.engine)


def add_module_attribute(model: nn.Module) -> None:
    """DDP scripts reach the model as `.module`. That is the same model, less the attribute, so unwrapping it ends."""

    def absent(self: object) -> object:
        raise AttributeError("module")

    def alias_of(original: nn.Module) -> nn.Module:
        def deep_copy(self: object, memo: dict[int, object]) -> nn.Module:
            return alias_of(copy.deepcopy(original, memo))

        def reduce(self: object, protocol: object) -> tuple[object, ...]:
            return operator.getitem, ([original], 0)

        cls = type(original)
        members = {"module": property(absent), "__deepcopy__": deep_copy, "__reduce_ex__": reduce}
        members["__module__"] = cls.__module__
        alias: nn.Module = object.__new__(type(cls.__name__, (cls, _Alias), members))
        object.__setattr__(alias, "__dict__", vars(original))
        return alias

    if not hasattr(model, "module"):
        vars(model)["module"] = alias_of(model)
