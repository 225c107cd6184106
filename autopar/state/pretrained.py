"""Lets a library's own `save_pretrained` write a parallel model, by showing it plain whole weights."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.capture.python_state.held import HeldTensors
from autopar.errors import CheckpointError
from autopar.runtime.params.tensor import ParallelTensor
from autopar.state.background import finish_saves
from autopar.state.hooks import entry_of, peers_of
from autopar.state.quantized import is_packed
from autopar.state.whole import is_sharded, whole_on_first, whole_tensor


def is_peft(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def saved_parameters(model: Any, options: dict[str, object]) -> Collection[Tensor]:
    """The parameters that go into the files. Of a peft model, these are the adapters'."""
    parameters = [p for p in model.parameters() if isinstance(p, ParallelTensor)]
    if not is_peft(model):
        return parameters
    # peft would gather sharded tensors, so it is asked about empty ones.
    entries = {key: x for key, x in model.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    empty = {key: torch.empty(x.shape, device="meta") for key, x in entries.items()}
    select, embeddings = sys.modules["peft"].get_peft_model_state_dict, options.get("save_embedding_layers", "auto")
    chosen = {id(x) for name in model.peft_config for x in select(model, empty, name, False, embeddings).values()}
    wanted = {id(entries[key]) for key, x in empty.items() if id(x) in chosen}
    return [p for p in parameters if id(p) in wanted or p.requires_grad]


@contextlib.contextmanager
def showing_whole_weights(model: nn.Module, parameters: Collection[Tensor], on_first: bool) -> Iterator[None]:
    """The model holds plain copies of these, on the host. With `on_first` all ranks enter, and only the first's does.

    The library may call a part of the model, such as a prompt encoder. That runs as plain Python.
    """
    peers, entry, wholes = peers_of(model), entry_of(model), dict[int, Tensor]()
    if any(map(is_packed, parameters)):
        raise CheckpointError("save_pretrained cannot write quantized weights. Save autopar.full_state_dict(model).")
    if on_first:
        peers.exchange_status("gathering weights to save them")
    for parameter in parameters:
        whole = whole_tensor(parameter)
        if peers.is_first or not on_first:
            wholes[id(parameter)] = nn.Parameter(whole.cpu(), parameter.requires_grad)
    put_back = HeldTensors(model).replace(lambda tensor: wholes.get(id(tensor), tensor))
    try:
        with entry.engine.state.passing_through() if entry else contextlib.nullcontext(), torch.no_grad():
            yield
    finally:
        put_back()


def save_pretrained(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Whole weights need no other rank. Sharded ones need all, and the first then writes."""
    finish_saves()
    peers, call = peers_of(model), inspect.signature(method).bind(*args, **kwargs)
    if (given := kwargs.get("state_dict", call.arguments.get("state_dict"))) is None:
        return _write_whole(model, functools.partial(method, *args, **kwargs), call.arguments, on_first=False)
    entries = whole_on_first(dict(given), peers)
    if not entries or (is_sharded(given) and not peers.is_first):
        return None
    (call.arguments if "state_dict" in call.arguments else call.arguments["kwargs"])["state_dict"] = entries
    return method(*call.args, **call.kwargs)


def save_on_first(model: Any, folder: Path) -> None:
    """Call it on every rank, however the weights are stored."""
    _write_whole(model, functools.partial(type(model).save_pretrained, model, os.fspath(folder)), {}, on_first=True)


def _write_whole(model: nn.Module, method: Callable[[], object], options: dict[str, object], on_first: bool) -> object:
    written = saved_parameters(model, options)
    on_first = on_first or is_sharded(written)
    with showing_whole_weights(model, written, on_first):
        return peers_of(model).on_first(method) if on_first else method()
