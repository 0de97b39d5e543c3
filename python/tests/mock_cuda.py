"""As much of `torch.cuda` as `test_gpu_mock.py` needs, on the mock driver, which must be on `LD_LIBRARY_PATH`.

The tensors are PyTorch's own, on the device `cuda:0`, so Dynamo and Sateen treat them as they would on a card. What
stands in is all that would call the CUDA runtime: the allocator, streams, graphs, and the ops that copy and fill.
Importing this changes PyTorch for good, so it is a plugin of pytest in a process of its own.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

DEVICE = torch.device("cuda:0")
DRIVER = ctypes.CDLL("libcuda.so.1")
OUT_OF_MEMORY = 2
NOT_READY = 600
GLOBAL_MODE = 0
RELAXED_MODE = 2


def _status(name: str, *arguments: Any) -> int:
    """Calls the driver. The context is current only meanwhile, so Sateen has to make it current for itself."""
    words = [ctypes.c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
    DRIVER.cuCtxPushCurrent_v2(CONTEXT)
    code = getattr(DRIVER, name)(*words)
    DRIVER.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_uint64()))
    return int(code)


def _call(name: str, *arguments: Any) -> None:
    assert _status(name, *arguments) == 0, name


def _create(name: str, *arguments: Any) -> int:
    handle = ctypes.c_uint64()
    _call(name, ctypes.byref(handle), *arguments)
    return handle.value


CONTEXT = ctypes.c_uint64()
assert DRIVER.cuInit(0) == 0 and DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(CONTEXT), 0) == 0


class Event:
    def __init__(self, stream: "Stream") -> None:
        self.handle = _create("cuEventCreate", 0)
        _call("cuEventRecord", self.handle, stream.cuda_stream)

    def query(self) -> bool:
        return _status("cuEventQuery", self.handle) != NOT_READY


class Stream:
    def __init__(self, handle: int | None = None) -> None:
        self.cuda_stream = _create("cuStreamCreate", 1) if handle is None else handle
        # The idle blocks, by size.
        self.free: dict[int, list[int]] = {}

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def record_event(self) -> Event:
        return Event(self)

    def wait_stream(self, other: "Stream") -> None:
        _call("cuStreamWaitEvent", self.cuda_stream, other.record_event().handle, 0)

    def synchronize(self) -> None:
        _call("cuStreamSynchronize", self.cuda_stream)


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: object = None) -> None:
        super().__init__(stream_ptr)


DEFAULT_STREAM = Stream(0)
_local = threading.local()


def current_stream(_device: object = None) -> Stream:
    return getattr(_local, "stream", DEFAULT_STREAM)


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    previous = current_stream()
    _local.stream = chosen
    try:
        yield
    finally:
        _local.stream = previous


def synchronize(_device: object = None) -> None:
    _call("cuCtxSynchronize")


class CUDAGraph:
    ready: int

    def replay(self) -> None:
        _call("cuGraphLaunch", self.ready, current_stream().cuda_stream)

    def reset(self) -> None:
        _call("cuGraphExecDestroy", self.ready)


@contextlib.contextmanager
def graph(target: CUDAGraph) -> Iterator[None]:
    """Captures on a new stream, whose blocks therefore stay the graph's."""
    synchronize()
    side = Stream()
    captured = ctypes.c_uint64()
    with stream(side):
        _call("cuStreamBeginCapture_v2", side.cuda_stream, GLOBAL_MODE)
        try:
            yield
        finally:
            _call("cuStreamEndCapture", side.cuda_stream, ctypes.byref(captured))
    target.ready = _create("cuGraphInstantiateWithFlags", captured, 0)
    _call("cuGraphDestroy", captured)


# The size of each block that is in use, and those of them that were recorded for another stream.
_live: dict[int, int] = {}
_shared: set[int] = set()
# The bytes in use after each allocation since the statistics were reset.
_totals: list[int] = []
# The host's side of each upload, which the driver reads as late as it may.
_staged: list[Tensor] = []


def _allocate(size: int) -> int:
    if idle := current_stream().free.get(size):
        return idle.pop()
    address = ctypes.c_uint64()
    mode = ctypes.c_uint32(RELAXED_MODE)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    code = _status("cuMemAlloc_v2", ctypes.byref(address), size)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    if code == OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    return address.value


def _release(address: int, home: Stream) -> None:
    size = _live.pop(address)
    if address not in _shared:
        home.free.setdefault(size, []).append(address)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None, **_: object
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    size = _span(shape, strides) * dtype.itemsize
    address = _allocate(size) if size else 0
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, size)
    if size:
        _live[address] = size
        _totals.append(sum(_live.values()))
        weakref.finalize(storage, _release, address, current_stream())
    layout = {"dtype": dtype, "size": tuple(shape), "stride": tuple(strides), "storage_offset": 0, "nbytes": size}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def _empty(shape: Sequence[int], dtype: torch.dtype | None = None, memory_format: Any = None, **_: object) -> Tensor:
    return empty_strided(shape, torch.empty(shape, device="meta", memory_format=memory_format).stride(), dtype)


def _copy(to: Tensor, source: Tensor, _non_blocking: bool = False) -> Tensor:
    raw = current_stream().cuda_stream
    on_device = to if to.is_cuda else source
    size = _span(on_device.shape, on_device.stride()) * on_device.itemsize
    if not size or to is source:
        return to
    if to.is_cuda and source.is_cuda:
        assert (to.dtype, to.shape, to.stride()) == (source.dtype, source.shape, source.stride())
        _call("cuMemcpyDtoDAsync_v2", to.data_ptr(), source.data_ptr(), size, raw)
        return to
    mirror = torch.empty_strided(on_device.shape, on_device.stride(), dtype=on_device.dtype, device="cpu")
    if to.is_cuda:
        assert size == to.numel() * to.itemsize
        _staged.append(mirror.copy_(source))
        _call("cuMemcpyHtoDAsync_v2", to.data_ptr(), mirror.data_ptr(), size, raw)
        return to
    _call("cuMemcpyDtoHAsync_v2", mirror.data_ptr(), source.data_ptr(), size, raw)
    current_stream().synchronize()
    return to.copy_(mirror)


def _cloned(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    if not storage.is_cuda:
        return torch.UntypedStorage(storage.nbytes()).copy_(storage)
    clone = empty_strided([storage.nbytes()], [1], torch.uint8)
    _call("cuMemcpyDtoDAsync_v2", clone.data_ptr(), storage.data_ptr(), storage.nbytes(), current_stream().cuda_stream)
    return clone.untyped_storage()


def _without_pinning(empty: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments, pin_memory=False, **keywords: empty(*arguments, **keywords)


LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("empty.memory_format", _empty, "CUDA")
LIBRARY.impl("empty_strided", empty_strided, "CUDA")
LIBRARY.impl("copy_", _copy, "CUDA")
LIBRARY.impl("fill_.Scalar", lambda x, value: _copy(x, torch.tensor(value, dtype=x.dtype, device="cpu")), "CUDA")
LIBRARY.impl("_local_scalar_dense", lambda x: x.cpu().item(), "CUDA")

torch.empty = _without_pinning(torch.empty)
torch.Tensor.record_stream = lambda tensor, _: _shared.add(tensor.untyped_storage().data_ptr())
torch._C._cuda_getCurrentRawStream = lambda _: current_stream().cuda_stream
torch._C._cuda_exchangeDevice = torch._C._cuda_maybeExchangeDevice = lambda _: 0
torch._C._dynamo.guards._empty_strided_cuda = empty_strided
torch.cuda._lazy_init = lambda: None
torch.UntypedStorage.clone = _cloned
torch.cuda.device_count = lambda: 1
torch.cuda.get_device_name = lambda _=None: "mock"
torch.cuda.get_device_capability = lambda _=None: (9, 0)
torch.backends.cudnn.version = lambda: None
torch.cuda._sleep = lambda _: None
torch.cuda.memory_allocated = lambda: sum(_live.values())
torch.cuda.max_memory_allocated = lambda: max(_totals)
torch.cuda.reset_peak_memory_stats = _totals.clear
for standing_in in (CUDAGraph, ExternalStream, Stream, current_stream, graph, stream, synchronize):
    setattr(torch.cuda, standing_in.__name__, standing_in)
