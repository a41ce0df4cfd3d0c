"""A run of calls that a device does in one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Fusion:
    """One call of `op` replaces the calls of `definition`, wherever they stand in that order and
    nothing else reads the values between them. List it in `Ops.fusions`."""

    op: str
    definition: Callable[..., Any]
    """A function of `Ops` and parameters, which it may only pass on. They become the new call's
    arguments, except for those whose names begin with an underscore. A `**` parameter, passed on
    to one call, stands for all the other arguments of that call."""
    accepts: Callable[..., bool] | None = None
    """Given all of the parameters by name, says whether `op` can take them."""
    expanded: Collection[str] = ()
    """The composites in `definition` that stand for their own definitions."""
