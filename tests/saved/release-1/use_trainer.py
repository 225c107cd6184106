"""The Trainer on two ranks, beside the stock one in one process."""

import tempfile
from pathlib import Path

import pytest
import transformers
from released import DEADLINE, FILES, held, llama, same_state, trainer_for

import autopar
from autopar.integrations.hf import Trainer


def figures(trainer, checkpoint=None):
    trainer.train(checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate()["eval_loss"]]


def stock(folder):
    trainer = trainer_for(transformers.Trainer, llama(), Path(folder, "stock"), 1)
    return figures(trainer), trainer.model


def ours(folder, expected, reference):
    options = {"mesh": (2,), "autopar_options": {"strategy": "1d"}}
    trainer = trainer_for(Trainer, llama(), Path(folder, "ours"), 2, **options)
    assert isinstance(trainer, transformers.Trainer)
    assert figures(trainer) == pytest.approx(expected, rel=2e-4) and held(trainer.model) < 0.6
    trainer.save_model(output_dir=f"{folder}/final")
    same_state(transformers.LlamaForCausalLM.from_pretrained(f"{folder}/final"), reference)

    # A model that is parallel already, from the checkpoint that the release's Trainer wrote.
    model = autopar.autoparallelize(llama(), strategy="zero3")
    trainer = trainer_for(Trainer, model, Path(folder, "resumed"), 2)
    assert figures(trainer, str(FILES / "checkpoint-trainer")) == pytest.approx(expected, rel=2e-4)
    same_state(model, reference)


def training(folder):
    ((expected, reference),) = autopar.launch(stock, 1, folder, timeout=DEADLINE)
    assert len(expected) == 4
    autopar.launch(ours, 2, folder, expected, reference, timeout=DEADLINE)


ALONE = [training]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        training(folder)
