"""What one rank sends, opens, works out and holds at 8, 64 and 512 ranks, with the same rows for each.

The status wire is real, with its ranks as threads. The host's work is that of one rank, which is handed the others'
surveys. Device memory is a plan's prediction. With --real, the ranks are processes that train a tiny Llama on gloo.
"""

import argparse
import itertools
import resource
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import common
import torch
import torch.distributed as dist
import transformers

import autopar
from autopar.planner.packing import Packer
from autopar.runtime.call.inputs import input_checksums
from autopar.runtime.comm import wire
from autopar.runtime.comm.startup import listen

ROWS, LENGTH, IMAGES = 4, 256, 32


def wire_counts(ranks):
    """A rank's sockets, and its messages and hops in one exchange of status."""
    store = dist.HashStore()

    def exchange(index):
        with listen("lo") as listener:
            listener.settimeout(600)
            own = wire.Wire(store, range(ranks), index, listener)
        with mock.patch.object(own, "_write", wraps=own._write) as write:
            own.post(b"status")
            assert len(own.collect(600)) == ranks
        return own, sum(len(call.args[0]) for call in write.call_args_list), write.call_count

    with ThreadPoolExecutor(ranks) as threads:
        everyone = [*threads.map(exchange, range(ranks))]
    first, messages, hops = everyone[0]
    return len(first._incoming) + len(first._outgoing), messages, hops


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))


def padded_batch(ranks):
    lengths = torch.randint(16, LENGTH, (ROWS, 1), generator=torch.Generator().manual_seed(0)).repeat(ranks, 1)
    shown = torch.arange(LENGTH) < lengths
    ids = torch.randint(64, shown.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": shown.long(), "labels": ids.masked_fill(~shown, -100)}


def real_counts(meaning):
    """This rank's sockets, and for a steady step its status messages and its main thread's milliseconds."""
    model = autopar.autoparallelize(llama(), strategy="dp", batch=meaning)
    batch, times = padded_batch(dist.get_world_size() if meaning == "global" else 1), []
    for _ in range(5):
        with mock.patch.object(wire.Wire, "_write", autospec=True, side_effect=wire.Wire._write) as write:
            start = time.thread_time()
            autopar.train_step(model, **batch)
            times.append(time.thread_time() - start)
    sockets = sum(each.is_socket() for each in Path("/proc/self/fd").iterdir())
    return sockets, sum(len(call.args[1]) for call in write.call_args_list), f"{1e3 * min(times):.0f}"


def host_seconds(ranks):
    """To check a padded batch under batch="global", and to find where its live tokens go."""
    model, batch = llama(), padded_batch(ranks)
    with mock.patch.object(Packer, "_survey", autospec=True, side_effect=Packer._survey) as survey:
        autopar.make_plan(model, ranks, batch, strategy="dp", outputs="unpadded")
    packer, sources, _ = survey.call_args.args
    others = types.SimpleNamespace(size=ranks, index=0, device=torch.device("cpu"))
    others.gather_objects = lambda own: [own] * ranks
    times = []
    for _ in range(5):
        start = time.thread_time()
        input_checksums([*batch.values()])
        packer.begin(sources, None, None, packer.shares(None), others)
        times.append(time.thread_time() - start)
    return min(times)


def peak_bytes(ranks):
    with torch.device("meta"):
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=2))
        batch = {"pixel_values": torch.empty(IMAGES * ranks, 3, 224, 224), "labels": torch.zeros(IMAGES * ranks).long()}
    return autopar.make_plan(model, ranks, batch, strategy="dp", hardware="h100").peak_bytes


def measure(ranks):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    fits = 64 * ranks < most_files
    counts = wire_counts(ranks) if fits else ("too many for this machine", "", "")
    return *counts, f"{1e3 * host_seconds(ranks):.0f}", f"{peak_bytes(ranks) / 1e9:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[8, 64, 256, 512])
    parser.add_argument("--real", action="store_true")
    if (args := parser.parse_args()).real:
        common.print_header("Ranks", "`batch`", "Sockets", "Status messages a step", "Main thread, ms")
        for ranks, meaning in itertools.product(args.ranks, ("global", "local")):
            common.print_row(ranks, meaning, *common.launch(real_counts, ranks, meaning)[0])
        return
    common.print_header("Ranks", "Sockets", "Messages an exchange", "Hops", "Host, padded rows, ms", "ViT's peak, GB")
    for ranks in args.ranks:
        common.print_row(ranks, *common.launch(measure, 1, ranks)[0])


if __name__ == "__main__":
    main()
