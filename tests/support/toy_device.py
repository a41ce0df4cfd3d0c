"""A stand-in for a GPU: the torch device "toy", and a module for it shaped like `torch.cuda`.

Like a GPU, it only queues ops, which run when the host waits for them. It refuses to mix with
host tensors, counts the waits, and freezes a graph's addresses and scalars. `install` changes torch
for the whole process, so only a child process may call it.
"""

import weakref
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
_SHAPE_DEPENDS_ON_DATA = (aten._local_scalar_dense.default, aten.nonzero.default)


class Runtime(_DummyBackendModule):
    def __init__(self):
        self.queue = deque()
        self.capture = None  # the ops of the graph being captured
        self.pinned = weakref.WeakSet()
        self.syncs = self.queued = self.replays = self.replayed = self.peak = self.allocated = 0
        self.total = 2**30
        self.used_by_others = 0

    def submit(self, work):
        if self.capture is not None:
            self.capture.append(work)
        else:
            self.queue.append(work)
            self.queued += 1

    def wait(self, position=None):
        """Run the queue, up to the op that was queued at that position."""
        if self.capture is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.syncs += 1
        while len(self.queue) > (0 if position is None else self.queued - position):
            self.queue.popleft()()

    def allocate(self, like):
        """Fresh memory holds NaNs and negative numbers."""
        size = like.untyped_storage().nbytes()
        if size > self.total - self.used_by_others - self.allocated:
            raise torch.OutOfMemoryError("toy out of memory")
        data = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        data.untyped_storage().fill_(255)
        allocation = _Allocation()
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(allocation, self._free, size)
        return ToyTensor(data, allocation)

    def _free(self, size):
        self.allocated -= size

    # What torch.cuda and torch.xpu have in common.

    def set_device(self, device):
        assert device == 0

    def synchronize(self):
        self.wait()

    def empty_cache(self):
        pass

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=self.total)

    def mem_get_info(self):
        return self.total - self.used_by_others - self.allocated, self.total

    def memory_reserved(self):
        return self.allocated

    def max_memory_reserved(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def graph_pool_handle(self):
        return object()

    def Event(self):
        return _Event(self)

    def Stream(self):
        return _Stream()

    def current_stream(self):
        return _Stream()

    def stream(self, stream):
        return nullcontext()

    @contextmanager
    def graph(self, graph, pool=None, stream=None):
        self.wait()
        self.capture, graph.pool = graph.ops, pool
        try:
            yield
        except RuntimeError:
            raise RuntimeError("operation failed due to a previous error during capture")  # noqa: B904
        finally:
            self.capture = None


class Graph:
    def __init__(self):
        self.ops, self.pool = [], None

    def replay(self):
        torch.toy.replays += 1
        torch.toy.replayed += len(self.ops)
        for work in self.ops:
            torch.toy.submit(work)


class _Allocation:
    pass


class _Stream:
    def wait_stream(self, stream):
        pass


class _Event:
    def __init__(self, runtime):
        self._runtime = runtime

    def record(self):
        self._position = self._runtime.queued

    def query(self):
        return self._runtime.queued - len(self._runtime.queue) >= self._position

    def synchronize(self):
        self._runtime.wait(self._position)


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, allocation):
        self = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device="toy:0"
        )
        self.memory, self.allocation = data, allocation
        return self

    def __repr__(self):
        return f"ToyTensor({list(self.shape)}, {self.dtype})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, *args, **kwargs or {})


def _dispatch(op, *args, **kwargs):
    runtime = torch.toy
    if op is aten.copy_.default:
        return _copy(*args, **kwargs)
    if op is aten._to_copy.default and torch.device(kwargs.get("device") or "toy").type == "cpu":
        return _copy(torch.empty(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype)), args[0])
    tensors = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
    if any(x.dim() and not isinstance(x, ToyTensor) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    host_args, host_kwargs = tree_map(partial(_moved, "cpu"), (args, kwargs))
    run = partial(op, *host_args, **host_kwargs)
    indexes = op in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
    masked = indexes and any(i is not None and i.dtype == torch.bool for i in args[1])
    if op in _SHAPE_DEPENDS_ON_DATA or masked:
        runtime.wait()
        return _wrap(run(), _Allocation())
    if op.is_view or op is aten._unsafe_view.default:
        return _wrap(run(), args[0].allocation)
    if op._schema.is_mutable:
        runtime.submit(run)
        return kwargs.get("out", args[0] if args else None)

    meta_args, meta_kwargs = tree_map(partial(_moved, "meta"), (args, kwargs))
    results = tree_map(runtime.allocate, op(*meta_args, **meta_kwargs))
    targets = [result.memory for result in tree_flatten(results)[0]]

    def compute():
        for target, value in zip(targets, tree_flatten(run())[0], strict=True):
            target.copy_(value)

    if "empty" not in op.__name__:
        runtime.submit(compute)
    return results


def _moved(where, x):
    if isinstance(x, torch.device):
        return torch.device(where)
    if not isinstance(x, ToyTensor):
        return x
    if where == "cpu":
        return x.memory
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=where)


def _wrap(values, allocation):
    return tree_map(lambda x: ToyTensor(x, allocation) if torch.is_tensor(x) else x, values)


def _copy(target, source, non_blocking=False):
    """A copy to or from the host waits, unless it is non-blocking and that memory is pinned."""
    runtime = torch.toy
    runtime.submit(partial(_moved("cpu", target).copy_, _moved("cpu", source)))
    for tensor in (target, source):
        on_host = not isinstance(tensor, ToyTensor)
        if on_host and not (non_blocking and tensor.untyped_storage() in runtime.pinned):
            runtime.wait()
    return target


def _launcher(kernel, grid):
    """Queue a Triton kernel, for the interpreter to run on the memory behind its arguments."""

    def launch(*args, **kwargs):
        values = tree_flatten((args, kwargs))[0]
        if any(torch.is_tensor(x) and not isinstance(x, ToyTensor) for x in values):
            raise ValueError(f"{kernel.fn.__name__} was given a pointer to host memory")
        args, kwargs = tree_map(partial(_moved, "cpu"), (args, kwargs))
        torch.toy.submit(partial(kernel.run, *args, grid=grid, warmup=False, **kwargs))

    return launch


def install_triton():
    from triton.runtime.interpreter import InterpretedFunction

    InterpretedFunction.__getitem__ = _launcher


def install():
    """Make the device, and its module `torch.toy`."""
    runtime = Runtime()
    _setup_privateuseone_for_python_backend("toy", runtime)
    library = runtime.library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_out):
        library.impl(op, partial(_dispatch, op), "PrivateUse1")
    for op in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        library.impl(op, partial(_dispatch, op), "PrivateUse1")
    library.impl("_copy_from", lambda x, to, later=False: _copy(to, x, later), "PrivateUse1")

    plain_empty = torch.empty

    def empty(*args, pin_memory=False, **kwargs):
        tensor = plain_empty(*args, **kwargs)
        if pin_memory:
            tensor.untyped_storage().fill_(255)
            runtime.pinned.add(tensor.untyped_storage())
        return tensor

    torch.empty = empty
