"""What makes a call so ordinary that the extension may run it with no more Python."""

from functools import partial

from torch import Tensor, is_grad_enabled
from torch._C import _increment_version, _is_any_autocast_enabled
from torch.autograd import forward_ad

from .._arguments import READY
from .._frameworks import SHORTCUTS
from .._native import Shortcut
from . import direct
from .checks import TRACERS, any_requires_grad

_UNWATCHED = [*TRACERS, (partial(getattr, forward_ad, "_current_level"), -1)]
_TENSORS = ((Tensor, Tensor.is_neg), (is_grad_enabled, any_requires_grad), _increment_version)

SHORTCUTS[Tensor] = Shortcut(direct, READY, [*_UNWATCHED, (_is_any_autocast_enabled, False)], *_TENSORS).attention
# A plan ignores autocast.
run = Shortcut(direct, READY, _UNWATCHED, *_TENSORS).run
