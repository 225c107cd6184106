"""`parallel(cls)` for Seq2SeqTrainer and trl's trainers, against the stock class under DDP."""

import functools
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from harness import DEVICE, on_cuda, on_ranks, slow
from models import LLAMA, llama
from trainers import assert_same_log, assert_same_run, collate, dataset, examples, grid, log_of, outcome, tokenizer

import autopar
from autopar.engine.engine import engine_of
from autopar.integrations.hf import parallel
from autopar.runtime.packing.arrangement import Arrangement

LOADING = {} if DEVICE == "cpu" else {"use_kernels": False}  # or transformers would download them


def of_trl(name, columns, settings, **arguments):
    """A function that gives the trainer's class and its arguments."""

    def set_up(base, common):
        import trl

        return getattr(trl, f"{name}Trainer"), {
            "model": str(base),
            "args": getattr(trl, f"{name}Config")(**common, bf16=False, model_init_kwargs={**LOADING}, **settings),
            "train_dataset": dataset(common["output_dir"], 29, *columns),
            "eval_dataset": dataset(common["output_dir"], 7, *columns),
            "processing_class": tokenizer(),
            **arguments,
        }

    return set_up


def seq2seq(base, common):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "vocab_size": 101}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.Seq2SeqTrainer, {
        "model": transformers.T5ForConditionalGeneration(config),
        "args": transformers.Seq2SeqTrainingArguments(**common, predict_with_generate=True, generation_max_length=6),
        "train_dataset": examples(29),
        "eval_dataset": examples(7),
        "data_collator": collate,
        "compute_metrics": lambda found: {"sum": found.predictions.sum(), "rows": len(found.predictions)},
    }


def reward(completions, **columns):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


# Adapters that start at zero would give DPO a margin of zero but for rounding, whose sign it logs.
LORA = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
GRPO = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
TRAINERS = {
    "seq2seq": seq2seq,
    "sft": of_trl("SFT", ["prompt", "completion"], {}),
    "sft with LoRA": of_trl("SFT", ["text"], {}, peft_config=LORA),
    "sft packed": of_trl("SFT", ["text"], {"packing": True, "max_length": 16}),
    "dpo": of_trl("DPO", ["prompt", "chosen", "rejected"], {}),
    "dpo with LoRA": of_trl("DPO", ["prompt", "chosen", "rejected"], {}, peft_config=LORA),
    "dpo precomputed": of_trl("DPO", ["prompt", "chosen", "rejected"], {"precompute_ref_log_probs": True}),
    "grpo": of_trl("GRPO", ["prompt"], GRPO, reward_funcs=reward),
}


class Captures(transformers.TrainerCallback):
    """Counts the graphs captured up to the end of each step, and keeps its plan."""

    def __init__(self):
        self.counts, self.plans = [], []

    def on_step_end(self, args, state, control, model, **parts):
        self.counts.append((engine := engine_of(model)) and engine.num_captures)
        self.plans.append(engine and autopar.get_plan(model))


def train(name, base, folder, strategy=None, resume=None):
    torch.manual_seed(0)
    common = {
        "output_dir": folder,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "use_cpu": DEVICE == "cpu",
        "report_to": [],
        "disable_tqdm": True,
    }
    cls, arguments = TRAINERS[name](base, common)
    trainer = parallel(cls)(**arguments, autopar_options={"strategy": strategy}) if strategy else cls(**arguments)
    trainer.add_callback(captures := Captures())
    with mock.patch.object(Arrangement, "take_on", autospec=True, side_effect=Arrangement.take_on) as balanced:
        trainer.train(resume)
    if strategy in ("auto", "zero3") and name in ("sft", "sft with LoRA", "dpo") and not resume:
        assert balanced.called, str(captures.plans[-1])
    if strategy in ("auto", "zero3") and not resume:
        assert captures.counts[3] - captures.counts[2] <= 1, captures.counts  # one may be for a batch of one row
    if strategy and not resume:
        assert not captures.plans[-1].breaks, captures.plans[-1].breaks
    if strategy in ("auto", "zero3", "1d") and name.startswith(("sft", "dpo")):
        assert "packed_attention" in str(captures.plans[0].sharded_graphs[0]), str(captures.plans[0])
    trainer.save_model(folder / "final")
    if strategy == "zero3" and getattr(trainer, "ref_model", None):
        assert trainer.ref_model.lm_head.weight.to_local().numel() < 0.6 * trainer.ref_model.lm_head.weight.numel()
    return outcome(trainer.model, log_of(trainer))


@pytest.mark.parametrize(
    ("strategy", "ranks", "name", "resumes"),
    [
        ("zero3", 2, "sft with LoRA", False),
        *(slow(strategy, 2, name, True) for name in TRAINERS for strategy in ("zero3", "auto") if name != "sft"),
        *(on_cuda("zero3", 2, name, False, is_slow=True) for name in TRAINERS),
        *grid("sft", True),
        *(slow(strategy, 2, name, False) for name in ("seq2seq", "dpo", "grpo") for strategy in ("1d", "pipeline")),
    ],
)
def test_every_logged_number_and_weight_is_the_stock_trainers(strategy, ranks, name, resumes, tmp_path):
    torch.manual_seed(0)
    llama(pad_token_id=0, num_hidden_layers=ranks // 2).save_pretrained(base := tmp_path / "base")
    for resume in (None, "checkpoint-2")[: 1 + resumes]:

        def run(kind, strategy=None, resume=resume):
            checkpoint = resume and str(tmp_path / kind / resume)
            return on_ranks(ranks, train, name, base, tmp_path / kind, strategy, checkpoint, timeout=400)[0]

        stock, ours = run("stock"), run("ours", strategy)
        assert_same_run(ours, stock, strategy)


@pytest.mark.parametrize("case", ["wrapped before", slow("quantized"), on_cuda("wrapped before")])
def test_trl_takes_a_wrapped_or_a_quantized_model_under_mixed_precision(case, tmp_path):
    def run(is_ours):
        import trl

        torch.manual_seed(0)
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": four_bits, "device_map": DEVICE} if case == "quantized" else {}
        model, cls = LLAMA.from_pretrained(tmp_path / "base", **options, **LOADING), trl.SFTTrainer
        if is_ours:
            cls = functools.partial(parallel(cls), autopar_options={"strategy": "zero3"})
            model = model if options else autopar.autoparallelize(model, strategy="zero3")
        settings = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "use_cpu": DEVICE == "cpu", "bf16": True}
        arguments = trl.SFTConfig(tmp_path / str(is_ours), per_device_train_batch_size=2, **settings)
        trainer = cls(
            model, arguments, None, dataset(tmp_path, 12, "text"), processing_class=tokenizer(), peft_config=LORA
        )
        trainer.train()
        assert all(p.to_local().numel() < p.numel() for p in trainer.model.parameters() if is_ours)
        return log_of(trainer)

    llama(pad_token_id=0, num_hidden_layers=1, hidden_size=64).save_pretrained(tmp_path / "base")
    assert_same_log(
        on_ranks(2, run, True, timeout=300)[0], on_ranks(2, run, False)[0], tolerance=2e-2
    )  # bf16 keeps 8 bits


def test_a_fused_head_that_is_not_recognized_is_mentioned_once_and_keeps_the_numbers(tmp_path):
    def run(is_ours):
        import trl

        head = trl.trainer.utils._ChunkedLogProbFunction
        forward = head.forward
        head.forward = staticmethod(lambda ctx, *of_a_later_release: forward(ctx, *of_a_later_release))
        torch.manual_seed(0)
        settings = {
            "max_steps": 2,
            "logging_steps": 1,
            "use_cpu": DEVICE == "cpu",
            "bf16": False,
            "save_strategy": "no",
        }
        arguments = trl.SFTConfig(tmp_path / str(is_ours), per_device_train_batch_size=2, **settings)
        cls = parallel(trl.SFTTrainer) if is_ours else trl.SFTTrainer
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model, data = llama(pad_token_id=0, num_hidden_layers=1), dataset(tmp_path, 12, "text")
            (trainer := cls(model, arguments, None, data, processing_class=tokenizer())).train()
        told = [x for x in said if f"does not recognize the fused head of trl {trl.__version__}" in str(x.message)]
        return log_of(trainer), len(told)

    (stock, _), (first, second) = on_ranks(2, run, False)[0], on_ranks(2, run, True)
    assert_same_log(first[0], stock)
    assert (first[1], second[1]) == (1, 0)


def test_a_transformers_that_is_untested_is_mentioned_and_one_without_our_hooks_refused(tmp_path):
    def check():
        import transformers

        arguments = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", report_to=[])
        transformers.__version__ = "9.1.0"
        with pytest.warns(UserWarning, match=r"not been tested with transformers 9\.1\.0\. If it wraps"):
            parallel(transformers.Trainer)(llama(), arguments)
        del transformers.Trainer._load_best_model
        with pytest.raises(autopar.AutoparError, match=r"transformers 9\.1\.0: its Trainer has no _load_best_model"):
            parallel(transformers.Trainer)(llama(), arguments)

    on_ranks(1, check)
