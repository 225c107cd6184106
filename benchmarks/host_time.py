"""The main thread's CPU time for a step whose tensors are so small that only the host's work is left.

On a GPU no step is faster than that. The model is a Llama of 16 layers, with clipping and fused AdamW.
"""

import argparse
import statistics
import time

import common
import peers
import torch
import torch.distributed as dist
import transformers

import autopar

ROWS, LENGTH, WARMUP = 4, 8, 6
# The strategy, whether the rows are padded, and the peer.
CASES = {
    "dp": ("dp", False, peers.ddp),
    "padded": ("dp", True, peers.ddp),
    "zero3": ("zero3", False, peers.fsdp2),
    "1d": ("1d", False, peers.dtensor),
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=16, use_cache=False, **sizes))


def batch_at(step, is_padded):
    generator, length = torch.Generator().manual_seed(step), LENGTH + is_padded * (step % 5)
    ids = torch.randint(64, (ROWS, length), generator=generator)
    if not is_padded:
        return {"input_ids": ids, "labels": ids}
    shown = torch.arange(length) < torch.randint(3, length, (ROWS, 1), generator=generator)
    return {"input_ids": ids, "attention_mask": shown.long(), "labels": ids.masked_fill(~shown, -100)}


def step(contender, batch):
    if contender.own_rows:
        batch = {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}
    with contender.context():
        contender.model(**batch).loss.backward()
    groups = [group["params"] for group in contender.optimizer.param_groups]  # plain tensors and DTensors do not mix
    norms = [torch.nn.utils.get_total_norm([p.grad for p in group]) for group in groups]
    norm = norms[0] if len(norms) == 1 else torch.stack([norms[0].full_tensor(), norms[1]]).norm()
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, 1.0, norm)
    contender.optimizer.step()
    contender.optimizer.zero_grad()


def contenders_for(name):
    strategy, _, peer = CASES[name]
    local = common.Contender(autopar.autoparallelize(llama(), strategy=strategy, batch="local"), own_rows=True)
    return {"peer": peer(llama()), "global": common.ours(llama(), strategy=strategy), "local": local}


def run(name, steps):
    contenders = contenders_for(name)
    seconds = {each: [] for each in contenders}
    for number in range(WARMUP + steps):
        for each, contender in contenders.items():
            batch = batch_at(number, CASES[name][1])
            dist.barrier()
            start = time.thread_time()
            step(contender, batch)
            seconds[each].append(time.thread_time() - start)
    return {each: statistics.median(times[WARMUP:]) for each, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    common.print_header("Case", "Peer", "Its time, ms", 'Ours / peer, `batch="global"`', '`batch="local"`')
    for name in args.cases:
        ranks = common.launch(run, 2, name, args.steps)
        peer, *ours = (max(rank[each] for rank in ranks) for each in ranks[0])
        common.print_row(name, CASES[name][2].__name__, f"{1e3 * peer:.0f}", *(f"{each / peer:.2f}" for each in ours))


if __name__ == "__main__":
    main()
