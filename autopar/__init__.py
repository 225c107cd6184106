"""An automatic parallelizer for PyTorch."""

from autopar.util.versions import __version__, blaming_untested_torch

with blaming_untested_torch():
    from autopar.api import autoparallelize, get_plan, make_plan, no_sync, train_step, unsharded
    from autopar.errors import AutoparError
    from autopar.plans.plan import Plan
    from autopar.rules.custom import register_rule
    from autopar.rules.rule import Rule
    from autopar.state.checkpoints import load, save
    from autopar.state.export import export, full_state_dict
    from autopar.state.lazy import lazy_init
    from autopar.tools.check_rule import check_rule
    from autopar.tools.launch import launch
    from autopar.tools.profile import profile
    from autopar.tools.verify import verify

__all__ = [
    "AutoparError",
    "Plan",
    "Rule",
    "__version__",
    "autoparallelize",
    "check_rule",
    "export",
    "full_state_dict",
    "get_plan",
    "launch",
    "lazy_init",
    "load",
    "make_plan",
    "no_sync",
    "profile",
    "register_rule",
    "save",
    "train_step",
    "unsharded",
    "verify",
]
