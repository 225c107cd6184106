"""`parallel(cls)` for sentence-transformers' trainer, which has its own loader, losses and saving."""

import pytest
import torch
import transformers
from harness import DEVICE, assert_same_state, on_ranks, slow
from models import QUIET, SMALL
from trainers import assert_same_log, dataset, grid, log_of, tokenizer

from autopar.integrations.hf import parallel


def train(folder, loss, strategy, resume):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(0)
    model = st.SentenceTransformer(str(folder.parent / "base"), device=DEVICE)
    settings = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "disable_tqdm": True}
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder), use_cpu=DEVICE == "cpu", gradient_accumulation_steps=2, report_to=[], **settings
    )
    cached = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    gathering = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    data = [dataset(folder, count, "anchor", "positive") for count in (32, 16)]
    parts = model, arguments, *data, cached if loss == "cached" else gathering
    cls, options = st.SentenceTransformerTrainer, {"autopar_options": {"strategy": strategy}}
    trainer = parallel(cls)(*parts, **options) if strategy else cls(*parts)
    trainer.train(resume and str(folder / resume))
    trainer.save_model(str(folder / "final"))
    held = sum(getattr(p, "to_local", p.detach)().numel() for p in model.parameters())
    return log_of(trainer), held


@pytest.mark.parametrize(
    ("strategy", "ranks", "loss", "resumes"),
    [("zero3", 2, "cached", False), *grid("cached", True), *(slow(x, 2, "gathering", False) for x in ("auto", "1d"))],
)
def test_the_log_and_the_saved_model_are_the_stock_trainers(strategy, ranks, loss, resumes, tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SMALL | QUIET, vocab_size=101, max_position_embeddings=16)
    for part in (transformers.BertModel(config), tokenizer()):
        part.save_pretrained(tmp_path / "base")
    for resume in (None, "checkpoint-2")[: 1 + resumes]:
        stock, stock_held = on_ranks(ranks, train, tmp_path / "stock", loss, None, resume, timeout=300)[0]
        ours, held = on_ranks(ranks, train, tmp_path / "ours", loss, strategy, resume, timeout=300)[0]
        assert_same_log(ours, stock)
        assert_same_state(*(transformers.BertModel.from_pretrained(tmp_path / x / "final") for x in ("ours", "stock")))
        assert held == stock_held if strategy == "auto" else held < 0.8 * stock_held
