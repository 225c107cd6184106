"""The connections on which ranks agree, with ranks as threads and as processes."""

import json
import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist
from harness import pair, train_both
from models import llama, text

import autopar
from autopar.errors import RankError
from autopar.runtime.comm import wire
from autopar.runtime.comm.startup import listen


def on_threads(count, work):
    with ThreadPoolExecutor(count) as threads:
        return [future.result(60) for future in [threads.submit(work, index) for index in range(count)]]


def connect(store, count, index):
    with listen("lo") as listener:
        listener.settimeout(30)
        return wire.Wire(store, range(100, 100 + count), index, listener)


@pytest.mark.parametrize(("count", "radix", "connections"), [(2, 16, 1), (5, 16, 4), (7, 2, 3), (9, 3, 4), (19, 4, 7)])
def test_rounds_keep_their_order_over_few_connections(count, radix, connections, monkeypatch):
    monkeypatch.setattr(wire, "_RADIX", radix)
    wires = on_threads(count, partial(connect, dist.HashStore(), count))
    rounds = [[os.urandom(size + index) for index in range(count)] for size in (0, 1 << 20, 16, 5000, 3)]

    def talk(index):
        for messages in rounds:
            wires[index].post(messages[index])
        return [wires[index].collect(30) for _ in rounds]

    assert on_threads(count, talk) == [rounds] * count
    assert {len(each._incoming) for each in wires} == {connections}


@pytest.mark.parametrize("radix", [2, 16])
def test_a_rank_that_is_silent_or_gone_ends_every_wait(radix, monkeypatch):
    monkeypatch.setattr(wire, "_RADIX", radix)
    *others, last = on_threads(5, partial(connect, dist.HashStore(), 5))
    for each in others:
        each.post(b"")
    assert not others[0].has_arrived()
    with pytest.raises(ConnectionError, match="Rank 104 has not answered"):
        others[3].collect(0.1)
    for peer in last._outgoing.values():
        peer.close()
    for each in others[:3]:
        with pytest.raises(ConnectionError, match="has closed"):
            each.collect(30)


def test_a_connection_without_the_token_is_dropped():
    store, wires = dist.HashStore(), {}
    first = threading.Thread(target=lambda: wires.update({0: connect(store, 2, 0)}))
    first.start()
    with socket.create_connection(json.loads(store.get("wire of 0"))[:2]) as stranger:
        stranger.sendall(b"0" * 64 + b"       1" + pickle.dumps([b"forged"]))
        wires[1] = connect(store, 2, 1)
        first.join(30)
        for index, each in wires.items():
            each.post(bytes([index]))
        assert wires[0].collect(30) == [b"\0", b"\1"]


@pytest.mark.parametrize("collectives", ["", "native"])
def test_training_and_its_errors_over_several_hops(collectives):
    def check():
        with mock.patch.object(wire, "_RADIX", 2), mock.patch.dict(os.environ, AUTOPAR_COLLECTIVES=collectives):
            model, reference = pair(llama, strategy="zero3")
            share, _ = train_both(model, reference, partial(text, padded=False))
            with pytest.raises(RankError, match=r"different|other values"):
                model(**text(dist.get_rank() // 2, padded=False)).loss.backward()
            model.zero_grad()
            train_both(model, reference, text, steps=1)
            return share

    assert autopar.launch(check, 3, timeout=120) == pytest.approx([0.5, 0.5, 0])  # of four rows
