"""The key under which the work on one of Dynamo's graphs is cached.

A wrong hit is a wrong result, so this describes only what it knows. A graph has no key if it holds anything else, such
as a custom op, whose Python code may have changed, or a tensor subclass.
"""

import functools
import hashlib
import struct
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx.experimental._config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._device import DeviceContext

from ._translator import TORCH_FOLDER, line_of

# Those whose `repr` tells their values apart.
LITERALS = (
    *(type(None), types.EllipsisType, bool, int, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# The namespaces of the ops, and the modules of the functions, that change only with PyTorch's or Python's version.
NAMESPACES = {"aten", "prims", "_c10d_functional"}
MODULES = {"torch", "builtins", "math", "operator", "_operator"}
# Higher-order ops that depend on nothing but their arguments.
REGIONS = {"tag_activation_checkpoint", "autograd_function_apply", "flex_attention"}
# What AOTAutograd and its partitioner read in a node's `meta`.
ANNOTATIONS = ("custom", "recompute", "ac_graph_id", "memory_budget")
# Settings that do not bear on a traced graph, and may be anything.
UNRELATED = ("debug", "enable_remote_autograd_cache")


class _NoKey(Exception):
    pass


def trace_key(module: GraphModule, examples: Sequence[object], options: object) -> bytes | None:
    """Guards on sizes that the trace goes on to add are no part of it: an entry holds those."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call:
        return None
    try:
        parts = [
            _versions(),
            _literal(options),
            _modes(),
            *_sizes(context),
            *_inputs(module, examples),
            *_graph(module),
        ]
    except (_NoKey, BypassAOTAutogradCache):
        return None
    return hashlib.blake2b(repr(parts).encode(errors="surrogateescape")).digest()


@functools.cache
def _versions() -> object:
    """The cache itself adds the extension's build."""
    folder = Path(__file__).parent
    sources = hashlib.blake2b()
    for path in sorted(folder.rglob("*.py")):
        sources.update(repr((str(path.relative_to(folder)), path.read_bytes())).encode())
    return sys.version, sympy.__version__, torch.__version__, torch.version.git_version, sources.hexdigest()


def _literal(value: object) -> object:
    if type(value) in LITERALS:
        return repr(value)
    if type(value) is float:
        # The `repr` of a NaN has no sign.
        return struct.pack("d", value)
    if isinstance(value, Node):
        return "%", value.name
    if isinstance(value, slice):
        return "slice", _literal((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return type(value).__name__, [_literal(item) for item in value]
    if isinstance(value, dict):
        return "dict", [_literal(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return "set", sorted(map(repr, map(_literal, value)))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return type(value).__name__, str(value.node.expr)
    if isinstance(value, torch.nn.attention.SDPBackend | torch.utils.checkpoint.CheckpointPolicy):
        return str(value)
    if callable(value):
        return _function(value)
    raise _NoKey


def _function(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        is_known, name = target.name() in REGIONS, target.name()
    elif isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = str(target)
        is_known = name.partition(".")[0] in NAMESPACES
    else:
        home, own = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
        name = f"{home}.{own}"
        is_known = home.partition(".")[0] in MODULES and getattr(sys.modules.get(home), own, None) is target
        # A patch may have taken the name.
        is_known &= not isinstance(target, types.FunctionType) or target.__code__.co_filename.startswith(TORCH_FOLDER)
    if not is_known:
        raise _NoKey
    return str(name)


def _modes() -> object:
    """The global state that decides which ops a trace records, and their types and strides."""
    modes = torch.overrides._get_current_function_mode_stack()
    has_transforms = torch._C._functorch.peek_interpreter_stack() or torch.autograd.forward_ad._current_level >= 0
    if has_transforms or torch._C._len_torch_dispatch_stack() or any(type(it) is not DeviceContext for it in modes):
        raise _NoKey
    backends = torch.backends
    attention = (
        *(backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()),
        *(backends.cuda.math_sdp_enabled(), backends.cuda.cudnn_sdp_enabled()),
        *(backends.cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
    )
    libraries = (
        *(backends.mkldnn.enabled, torch._C._get_nnpack_enabled(), backends.cpu.get_cpu_capability()),
        *(backends.cudnn.enabled, backends.cudnn.deterministic, backends.opt_einsum.enabled),
        *(backends.opt_einsum.strategy, torch.get_num_threads()),
    )
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    autograd = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_view_replay_enabled()
    determinism = torch._C._get_deterministic_algorithms(), torch._C._get_deterministic_fill_uninitialized_memory()
    defaults = torch.get_default_dtype(), [mode.device for mode in modes], torch.is_autocast_cache_enabled()
    settings = [
        {name: value for name, value in config.get_config_copy().items() if not name.startswith(UNRELATED)}
        for config in (torch._functorch.config, torch.fx.experimental._config)
    ]
    # With one of these, the partitioner rounds what it saves.
    settings.append(torch._inductor.config.post_grad_fusion_options)
    return _literal((attention, libraries, autocast, autograd, determinism, defaults, settings))


def _sizes(context: Any) -> Iterator[object]:
    """What is already known of the symbolic sizes, on which the trace and the rules may rely."""
    known = context.fake_mode.shape_env
    yield repr(known.settings)
    yield [str(guard.expr) for guard in known.guards]
    yield [str(check.expr) for checks in known.deferred_runtime_asserts.values() for check in checks]
    yield [sorted(map(str, table.items())) for table in (known.var_to_range, known.replacements)]


@functools.cache
def _gpu(device: torch.device) -> object:
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), torch.backends.cudnn.version()


def held_tensors(module: GraphModule) -> dict[str, torch.Tensor]:
    """Those that Dynamo made the graph's own, as an optimizer's state. AOTAutograd passes them before the inputs."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _layout(tensor: torch.Tensor) -> object:
    return _literal((tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()))


def _tensor(given: object, fake: object) -> object:
    if type(given) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(given, torch.Tensor):
        raise _NoKey
    if given.layout != torch.strided or given.is_nested or given.is_quantized:
        raise _NoKey
    # The graph may have changed the layout of the fake tensor, so that counts only for its symbols.
    is_dynamic = isinstance(fake, FakeTensor) and has_free_symbols(fake)
    layout = _layout(fake if isinstance(fake, FakeTensor) and is_dynamic else given)
    kind = type(given).__name__, given.dtype, given.device, given.is_conj(), given.is_neg(), given._is_zerotensor()
    autograd = given.requires_grad, given.is_leaf, given.is_inference(), given._is_view()
    gradient = getattr(given, "grad_dtype", None) if given.is_leaf else None
    return layout, _literal((kind, autograd, gradient)), _gpu(given.device) if given.is_cuda else None


def _inputs(module: GraphModule, examples: Sequence[Any]) -> Iterator[object]:
    held = held_tensors(module)
    yield list(held)
    facts: list[dict[str, Any]] = [{} for _ in held]
    facts += [node.meta for node in module.graph.find_nodes(op="placeholder")]
    # The first position of each tensor and each storage, which shows how the inputs alias.
    first: dict[object, int] = {}
    for position, (meta, given) in enumerate(zip(facts, [*held.values(), *examples], strict=True)):
        if isinstance(given, torch.SymInt):
            yield _literal(given)
        else:
            yield _tensor(given, meta.get("example_value"))
            yield first.setdefault(id(given), position), first.setdefault(given.untyped_storage(), position)
            yield _literal(meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _graph(module: GraphModule) -> Iterator[object]:
    if module.meta.get("_checkpoint_context_fn"):
        raise _NoKey
    # Any other attribute is a constant, whose value the trace would keep.
    attributes = {*held_tensors(module), *dict(module.named_children())}
    for node in module.graph.nodes:
        if node.op == "call_function" and not isinstance(node.target, torch._ops.HigherOrderOperator):
            # This also refuses those of PyTorch's functions that look up a Python object.
            check_node_safe(node)
        if node.op == "call_module" or (node.op == "get_attr" and node.target not in attributes):
            raise _NoKey
        annotations = [node.meta.get(name) for name in ANNOTATIONS]
        # Errors name the line.
        yield node.op, node.name, _literal((node.target, node.args, node.kwargs, annotations)), line_of(node)
    for name, child in module.named_children():
        if not isinstance(child, GraphModule):
            raise _NoKey
        yield name, list(_graph(child))
