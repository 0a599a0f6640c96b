"""A device that is not the host, and yet has values: tensors that claim to be on `meta`, and hold CPU tensors.

Like a GPU, it refuses to mix its tensors with the host's, or to hand NumPy one. It counts the times that the host reads
from it, and can replay kernels as a CUDA graph does. Plain meta tensors cannot show that the numbers come out right.
"""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from tianshou_ext.engine.compiling.compiler import undone

aten = torch.ops.aten
READS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default, aten.equal.default}
TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}


class Foreign(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="meta", **layout)
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside of its device")

    def __repr__(self):
        return f"Foreign({self.held})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied

    def numpy(self, force=False):
        assert force, "NumPy cannot read a tensor on a device"
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()


class _Kernels(TorchDispatchMode):
    waits = 0
    graph = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        inside = any(isinstance(x, Foreign) for x in tensors)
        target = kwargs.get("device")
        outside = target.type != "meta" if target is not None else not inside
        if not inside and outside:
            return op(*args, **kwargs)
        if self.graph is not None:
            assert all(isinstance(x, Foreign) or not x.ndim for x in tensors), f"a graph cannot read the host in {op}"
        if op is aten.copy_.default:
            outside = not isinstance(args[0], Foreign)
        elif inside and op not in TAKE_HOST_INDICES:
            assert all(isinstance(x, Foreign) or not x.ndim for x in tensors), f"{op} mixes devices"
        masks = op is aten.index.Tensor and any(getattr(x, "dtype", None) == torch.bool for x in args[1])
        self.waits += outside or masks or op in READS
        held = tree_map(lambda x: x.held if isinstance(x, Foreign) else x, (args, kwargs))
        kernel = functools.partial(
            op, *held[0], **held[1] | ({} if target is None else {"device": torch.device("cpu")})
        )
        result = kernel()
        if self.graph is not None and not op.is_view:
            self.graph.append((kernel, result))
        if outside or result is None:
            return result
        result = tree_map(lambda x: Foreign(x) if isinstance(x, torch.Tensor) else x, result)
        return return_and_correct_aliasing(op, args, kwargs, result) if inside else result


class _Literals(TorchFunctionMode):
    """These make a meta tensor without a kernel."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return function(*args, **kwargs | {"device": "cpu"}).to("meta")
        return function(*args, **kwargs)


class ForeignDevice:
    """Inside, `device="meta"` means this device."""

    def __enter__(self):
        self._modes = _Kernels(), _Literals()
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *error):
        for mode in reversed(self._modes):
            mode.__exit__(*error)

    @property
    def waits(self):
        return self._modes[0].waits

    def captured(self, call, state):
        """In place of a CUDA graph: the same kernels on the same memory, with no Python between them."""
        kernels, before = self._modes[0], self.waits
        with undone(state):
            kernels.graph = graph = []
            outputs = call()
            kernels.graph = None
        assert self.waits == before

        def replay():
            with torch.set_grad_enabled(learns), torch._C._AutoDispatchBelowADInplaceOrView():
                for kernel, then in graph:
                    for old, new in zip(tree_leaves(then), tree_leaves(kernel()), strict=True):
                        if old is not None and old is not new:
                            old.copy_(new)
            return [x.clone() for x in outputs]

        learns = torch.is_grad_enabled()
        return replay
