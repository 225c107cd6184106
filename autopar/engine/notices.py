"""What the first rank tells the user, once for each model: that it is slower than they may think."""

from __future__ import annotations

import warnings
import weakref

from autopar.errors import GraphBreak
from autopar.plans.plan import Plan

_SEE_PLAN = "print(autopar.get_plan(model)) has the details."


class Notices:
    """For one model."""

    def __init__(self, speaks: bool) -> None:
        self._tells_of_python = self._tells_of_unsplit = speaks
        self._seen: weakref.WeakSet[Plan] = weakref.WeakSet()

    def after_python(self, module: str, reason: GraphBreak) -> None:
        if self._tells_of_python:
            self._tells_of_python = False
            problem = f"autopar runs {module or 'the model'} in Python, where it can optimize less. {reason}"
            warnings.warn(f"{problem} The numbers stay the same. {_SEE_PLAN}", stacklevel=1)

    def after_graph(self, plan: Plan) -> None:
        """Of a call that trains."""
        if not self._tells_of_unsplit or plan in self._seen:
            return
        self._seen.add(plan)
        if plan.unsplit and (share := plan.unsplit_share()) > 0.5:
            self._tells_of_unsplit = False
            largest = max(plan.unsplit, key=lambda each: each.flops)
            problem = f"autopar's plan leaves {share:.0%} of the arithmetic unsplit, so every rank repeats it."
            example = f"The largest part is {largest.operator} in {largest.module or 'the model'}: {largest.reason}."
            warnings.warn(f"{problem} {example} {_SEE_PLAN}", stacklevel=1)
