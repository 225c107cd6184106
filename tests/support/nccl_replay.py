"""Replays all ranks' calls under NCCL's rules, and says where they would hang.

The rules are those of torch's ProcessGroupNCCL, as of 2.16, and of NCCL's user guide:

- A communicator is made at its first use, and the host waits there for all its members. With `device_id=` it is made
  eagerly instead, by a split in which every rank of the world takes part. From torch 2.15 on that is the only way.
  autopar's groups are not split but made by their members, who meet there on gloo too.
- A batch of sends and receives is one kernel on the group's communicator. A lone one gets a communicator for its two
  ranks, unless the group was made eagerly. A message never passes between communicators, and has no tag.
- The first message in each direction connects the two ranks, and the host waits for the other side.
- A communicator runs its kernels in order. A send lasts until its receive runs.
- `wait` does not stop the host. It makes all later kernels depend on that one.
- With NCCL_LAUNCH_ORDER_IMPLICIT, and when a GPU has no room for two, a device runs its kernels one at a time.
"""

import collections
import itertools
from dataclasses import dataclass
from typing import NamedTuple


class Collective(NamedTuple):
    number: int
    group: tuple  # a name, and the members
    signature: tuple


class Messages(NamedTuple):
    number: int
    group: tuple
    messages: list  # each as sender, receiver, count and dtype
    is_batch: bool


class Wait(NamedTuple):
    number: int


class NewGroup(NamedTuple):
    """A call of `new_group`."""


@dataclass
class Kernel:
    call: Collective | Messages
    communicator: tuple
    after: set  # the kernels that it depends on
    unmatched: list


class Replay:
    def __init__(self, logs, eager, serial):
        self.eager, self.serial, self.ranks = eager, serial, range(len(logs))
        self.calls = [collections.deque(log) for log in logs]
        self.streams = [collections.defaultdict(collections.deque) for _ in logs]
        self.awaited, self.finished = ([set() for _ in logs] for _ in range(2))
        self.come, self.splits = collections.defaultdict(set), [0] * len(logs)
        self.progress, self.obstacles = 0, {}

    def meet(self, rank, place, members, what):
        """Whether all `members` have come to this place on the host."""
        self.progress += rank not in self.come[place]
        self.come[place].add(rank)
        if missing := sorted(set(members) - self.come[place]):
            self.obstacles[rank] = f"{what} without {missing}"
        return not missing

    def launch(self, rank, call):
        if isinstance(call, Wait):
            self.awaited[rank].add(call.number)
            return True
        if isinstance(call, NewGroup):
            has_split = not self.eager or self.meet(rank, self.splits[rank], self.ranks, "splits the world")
            self.splits[rank] += has_split
            return has_split
        communicator, messages = call.group, [*getattr(call, "messages", ())]
        if messages and not (call.is_batch or self.eager):
            communicator = f"a pair in {call.group[0]}", tuple(sorted(messages[0][:2]))
        if not (self.eager or self.meet(rank, communicator, communicator[1], f"makes a communicator {communicator}")):
            return False
        ends = [message[:2] for message in messages]
        if not all([self.meet(rank, (communicator, each), each, f"connects {each}") for each in ends]):  # noqa: C419
            return False
        self.awaited[rank] -= self.finished[rank]
        self.stream(rank, communicator).append(Kernel(call, communicator, set(self.awaited[rank]), messages))
        return True

    def stream(self, rank, communicator):
        return self.streams[rank][None if self.serial else communicator]

    def running(self, rank, communicator):
        kernel = next(iter(self.stream(rank, communicator)), None)
        return (
            kernel if kernel and kernel.communicator == communicator and kernel.after <= self.finished[rank] else None
        )

    def finish(self, rank, communicator):
        self.finished[rank].add(self.stream(rank, communicator).popleft().call.number)

    def run_kernel(self, rank, communicator):
        """Whether the kernel at the head of this stream has got any further."""
        if not (kernel := self.running(rank, communicator)):
            return False
        if isinstance(kernel.call, Collective):
            others = [self.running(member, communicator) for member in communicator[1]]
            if not all(other and isinstance(other.call, Collective) for other in others):
                return False
            signatures = {other.call.signature for other in others}
            assert len(signatures) == 1, f"the ranks {communicator[1]} meet in different collectives: {signatures}"
            for member in communicator[1]:
                self.finish(member, communicator)
            return True
        for message in kernel.unmatched:
            other = self.running(sum(message[:2]) - rank, communicator)
            if theirs := other and next((each for each in other.unmatched if each[:2] == message[:2]), None):
                assert theirs == message, f"the message {message} meets {theirs}"
                kernel.unmatched.remove(message)
                other.unmatched.remove(theirs)
                return True
        if not kernel.unmatched:
            self.finish(rank, communicator)
        return not kernel.unmatched

    def hangs(self):
        before = -1
        while before != self.progress:
            before = self.progress
            for rank, calls in enumerate(self.calls):
                while calls and self.launch(rank, calls[0]):
                    calls.popleft()
                    self.progress += 1
                for stream in [*self.streams[rank].values()]:
                    while stream and self.run_kernel(rank, stream[0].communicator):
                        self.progress += 1
        hosts = [f"rank {rank} {self.obstacles[rank]}" for rank in self.ranks if self.calls[rank]]
        heads = [(rank, stream[0]) for rank in self.ranks for stream in self.streams[rank].values() if stream]
        return hosts + [f"rank {rank} stays in {kernel.call}" for rank, kernel in heads]


def assert_no_hang(logs):
    for eager, serial in itertools.product((False, True), repeat=2):
        how = f"{'eager' if eager else 'lazy'} groups, and kernels {'one at a time' if serial else 'side by side'}"
        hangs = Replay(logs, eager, serial).hangs()
        assert not hangs, f"NCCL would hang with {how}: {'; '.join(hangs)}"
