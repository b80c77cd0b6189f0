"""A GPU's rules on the CPU, for the faults that only a GPU would show.

Tensors "on the GPU" are marked host tensors. Mixing them with others fails, reads of them are counted, and a graph
replays the recorded operations on the recorded memory without running any of the product's Python.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

GPU = torch.device("cuda", 0)
FREE_BYTES = 3_000_000_000

_READS = {"cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "equal", "unique", "nonzero"}
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type"}


def _is_remote(value):
    return isinstance(value, Tensor) and value.__dict__.get("remote", False)


def _marked(value, remote=True):
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor):
            tensor.remote = remote
    return value


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.num_reads = self.num_replays = 0
        self.recording = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        leaves = tree_leaves((args, kwargs))
        remote = any(map(_is_remote, leaves))
        if name == "__get__":
            if remote and func.__self__.__name__ == "device":
                return GPU
        elif name == "__set__":  # a module's parameter takes its moved data
            args[0].remote = _is_remote(args[1])
            return func(*args)
        named = [
            each
            for each in leaves
            if isinstance(each, torch.device)
            or (name == "to" and each in ("cpu", "cuda") if isinstance(each, str) else False)
        ]
        if func is torch.device or name == "_parse_to" or not (remote or named):
            return func(*args, **kwargs)
        goes_remote = torch.device(named[0]).type == "cuda" if named else name not in _READS
        if remote:
            self._check(name, args, leaves, reads=not goes_remote)
        args, kwargs = tree_map(
            lambda each: torch.device("cpu") if isinstance(each, torch.device) else each, (args, kwargs)
        )
        if name in ("to", "cpu") and goes_remote != remote:
            assert self.recording is None, "a graph cannot hold a copy from the host"
            return _marked(func(*args, **kwargs).clone(), goes_remote)
        writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        if self.recording is not None and writes:
            self.recording.append(lambda: func(*args, **kwargs))
            return args[0]
        result = self._computed(func, args, kwargs)
        return result if writes else _marked(result, goes_remote)

    def _check(self, name, args, leaves, reads):
        assert name not in ("numpy", "__array__"), "a tensor on the GPU has no NumPy view"
        if reads:
            assert self.recording is None, f"a graph cannot hold {name}, which reads back"
            self.num_reads += 1
        on_host = [each for each in leaves if isinstance(each, Tensor) and each.ndim and not _is_remote(each)]
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            from_host = on_host or any(isinstance(index, list) for index in indices)
            assert self.recording is None or not from_host, "a graph cannot hold an index from the host"
            on_host = [each for each in on_host if not any(each is index for index in indices)]
        assert name in _MAY_MIX or not on_host, f"{name} got tensors on both devices"

    def _computed(self, func, args, kwargs):
        if self.recording is None:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)  # from whatever the memory holds, as only its shape matters yet
        inputs = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}

        def again():
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                kept.copy_(new)

        if any(
            isinstance(each, Tensor) and each.untyped_storage().data_ptr() not in inputs for each in tree_leaves(result)
        ):
            self.recording.append(again)
        return result

    def install(self, patch):
        gpu, interpret = self, InterpretedFunction.run

        def run_kernel(kernel, *args, **kwargs):
            assert all(_is_remote(each) for each in args if isinstance(each, Tensor)), "a kernel got a host tensor"
            if gpu.recording is not None:
                return gpu.recording.append(lambda: interpret(kernel, *args, **kwargs))
            with torch._C.DisableTorchFunction():
                return interpret(kernel, *args, **kwargs)

        class Graph(list):
            def replay(self):
                gpu.num_replays += 1
                with torch._C.DisableTorchFunction():
                    for operation in self:
                        operation()

        @contextmanager
        def capture(graph, *_):
            gpu.recording = graph
            try:
                yield
            finally:
                gpu.recording = None

        patch.setattr(InterpretedFunction, "run", run_kernel)
        patch.delenv("FOREDRAFT_DEVICE")
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "mem_get_info": lambda device=None: (FREE_BYTES, FREE_BYTES),
            "device": lambda device: nullcontext(),
            "Stream": lambda device: None,
            "graph_pool_handle": lambda: None,
            "CUDAGraph": Graph,
            "graph": capture,
        }.items():
            patch.setattr(torch.cuda, name, value)
