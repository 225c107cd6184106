"""torch's private Python names, and the differences between its versions. Other code calls them as `_torch.name`."""

# ruff: noqa: F401, F403
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autopar._torch.attention import *
from autopar._torch.autograd import *
from autopar._torch.backports import (
    before_gradients_are_added,
    is_faking,
    patch_older_dtensor,
    restore_subclass_dispatch,
    run_below_mode,
)
from autopar._torch.compiling import *
from autopar._torch.distributed import *
from autopar._torch.dynamo import *
from autopar._torch.functions import Context, Function, intercept_functions, is_made_by_vmap
from autopar._torch.modes import *
from autopar._torch.modes import added_attributes
from autopar._torch.operators import *
from autopar._torch.optimizers import *
from autopar._torch.symbols import *
from autopar._torch.tensors import *
from autopar._torch.tensors import is_shared

StridedShard = _StridedShard
