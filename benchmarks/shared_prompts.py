"""Times a policy-gradient update on 8 answers to one prompt a rank, beside DDP, and DDP around a rewrite by hand.

`llama` is the model of post_training.py, with prompts of 512 random tokens and answers of about 64. `pretrained` is
distilbert/distilgpt2, with 128 tokens of Python's documentation as the prompt, and about 16 as each answer.
"""

import argparse
import random
from pydoc_data.topics import topics

import by_hand
import common
import peers
import post_training
import torch
import torch.distributed as dist
import transformers

import autopar

PRETRAINED, ANSWERS = "distilbert/distilgpt2", 8


class Job:
    def __init__(self, name):
        self.is_llama = name == "llama"
        self.prompt, self.answer = (512, 64) if self.is_llama else (128, 16)
        if self.is_llama:
            self.text = torch.randint(
                3, post_training.VOCABULARY, (50_000,), generator=torch.Generator().manual_seed(0)
            )
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
            self.text = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split())[:200_000]).input_ids)

    def model(self):
        if self.is_llama:
            return post_training.llama()
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    def length_at(self, step):
        return self.prompt

    def batch(self, step):
        draw = random.Random(f"{step} {dist.get_rank()}")
        lengths = torch.tensor([post_training.log_normal(draw, self.answer) for _ in range(ANSWERS)])
        prompt, *answers = (
            self.text[draw.randrange(len(self.text) - size) :][:size]
            for size in (self.prompt, *[lengths.max()] * ANSWERS)
        )
        shown, advantages = torch.arange(lengths.max()) < lengths[:, None], [draw.uniform(0.5, 1.5) for _ in answers]
        return {"prompt": prompt, "answers": torch.stack(answers), "shown": shown, "weights": torch.tensor(advantages)}


def policy_loss(scores, shown, weights):
    return -(scores * weights[:, None] * shown).sum() / shown.sum()


def from_logits(output, batch):
    """As such scripts have it. The logits are those of the prompt's last position and of the answers'."""
    scores = output.logits[:, :-1].log_softmax(-1).gather(-1, batch["answers"][..., None])[..., 0]
    return policy_loss(scores, batch["shown"], batch["weights"])


class Updater(common.Contender):
    """The script's own loop, which is the same for DDP and for us."""

    def step(self, batch):
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def loss(self, batch):
        prompts, keep = batch["prompt"].expand(ANSWERS, -1), batch["answers"].shape[1] + 1
        ids, mask = torch.cat([prompts, batch["answers"]], 1), torch.cat([torch.ones_like(prompts), batch["shown"]], 1)
        return from_logits(self.model(input_ids=ids, attention_mask=mask, logits_to_keep=keep, use_cache=False), batch)


class ByHand(Updater):
    def loss(self, batch):
        return policy_loss(
            self.model(batch["prompt"], batch["answers"], batch["shown"]), batch["shown"], batch["weights"]
        )


class Stepper(Updater):
    """With the loss inside the graph."""

    def step(self, batch):
        prompts = batch["prompt"].expand(ANSWERS, -1)
        ids, mask = torch.cat([prompts, batch["answers"]], 1), torch.cat([torch.ones_like(prompts), batch["shown"]], 1)
        mask_of_answers = torch.cat([torch.zeros_like(prompts), batch["shown"]], 1)[:, 1:]
        target = {"answers": ids[:, 1:], "shown": mask_of_answers, "weights": batch["weights"]}
        loss = autopar.train_step(self.model, input_ids=ids, attention_mask=mask, loss_fn=from_logits, target=target)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def run(name, steps):
    job = Job(name)
    contenders = {
        "DDP": Updater(peers.ddp(job.model()).model),
        "By hand": ByHand(peers.ddp(by_hand.SharedPrompt(job.model())).model),
        "Ours": Updater(autopar.autoparallelize(job.model(), batch="local")),
        "Ours, `train_step`": Stepper(autopar.autoparallelize(job.model(), batch="local")),
    }
    return common.race(contenders, job, steps, warmup=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=("llama", "pretrained"))
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    for number, name in enumerate(args.jobs):
        seconds = common.launch(run, 2, name, args.steps)[0]
        if not number:
            common.print_header("Model", *(f"{each}, ms" for each in seconds))
        common.print_row(name, *(f"{1e3 * each:.0f}" for each in seconds.values()))


if __name__ == "__main__":
    main()
