"""LoRA adapters for a model that is only planned or verified."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from autopar.errors import OptionError


def with_lora(model: torch.nn.Module, rank: int, targets: Sequence[str] = ()) -> nn.Module:
    """On the modules whose names end in one of `targets`, or else on all linear layers but the head."""
    try:
        import peft
    except ImportError as error:
        raise OptionError("LoRA needs peft: pip install peft.") from error
    try:
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=[*targets] or "all-linear"))
    except ValueError as error:
        raise OptionError(f"LoRA cannot be added: {str(error).splitlines()[0][:300]}") from error
