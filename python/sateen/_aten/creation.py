"""Tensors from numbers, random or not, and copies. The traced result says what their type and layout are."""

from .._errors import Unsupported
from .._native import Dim, Tensor
from .._sizes import larger, product
from .rules import Op, Value, is_float, rule, wide, widened


@rule("clone lift_fresh_copy _to_copy prims::convert_element_type prims::copy_strided")
def converted(op: Op, x: Tensor, *_: object, **_layout: object) -> Tensor:
    return op.tensor(x, op.dtype)


@rule("copy")
def copy(op: Op, _target: Tensor, source: Value, _non_blocking: bool = False) -> Tensor:
    source = op.tensor(source, op.dtype)
    extra = len(source.shape) - len(op.shape)
    return source.reshape(source.shape[extra:]) if extra > 0 else source


@rule("empty.memory_format empty_like empty_strided empty_permuted new_empty_strided prims::empty_strided")
def empty(op: Op, *_: object, **_layout: object) -> Tensor:
    return op.tensor(0, op.dtype)


@rule("scalar_tensor")
def scalar(op: Op, value: Value, **_layout: object) -> Tensor:
    return op.tensor(value, op.dtype)


@rule("full full_like fill.Scalar fill.Tensor")
def full(op: Op, _like: object, value: Value, **_layout: object) -> Tensor:
    return op.tensor(value, op.dtype)


@rule("arange.start_step")
def arange(op: Op, start: Value, _end: Value, step: Value = 1, **_layout: object) -> Tensor:
    return iota(op, op.shape[0], start=start, step=step)


@rule("prims::iota")
def iota(op: Op, _length: object, *, start: Value, step: Value, **_layout: object) -> Tensor:
    is_whole = isinstance(start, int | Dim) and isinstance(step, int | Dim)
    dtype = "i64" if is_whole or not is_float(op.dtype) else "f64"
    positions = op.graph.iota(dtype, op.shape, 0)
    positions = positions if step == 1 else positions * op.tensor(step, dtype)
    return positions if start == 0 else positions + op.tensor(start, dtype)


@rule("linspace")
def linspace(op: Op, start: Value, end: Value, _count: object, **_layout: object) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    count = op.shape[0]
    # Eager first cuts the ends to whole numbers. Its steps are in `f32` on a GPU, and that decides where they fall.
    is_narrow = wide(op.dtype) == "f32" if is_float(op.dtype) else op.result.is_cuda
    dtype = "f32" if is_narrow else "f64"
    start, end = (op.tensor(bound, op.dtype).convert(dtype) for bound in (start, end))
    positions = op.positions(count)
    last = op.tensor(count - 1, "i64")
    step = (end - start) / last.maximum(1).convert(dtype)
    rising = start + step * positions.convert(dtype)
    falling = end - step * (last - positions).convert(dtype)
    return op.tensor(positions.lt(larger(count // 2, 1)).select(rising, falling), op.dtype)


def seed_of(op: Op) -> Tensor:
    if op.node.kwargs.get("generator") is not None:
        raise Unsupported("a generator of its own")
    return op.seed()


@rule("rand rand_like")
def rand(op: Op, _like: object, **_layout: object) -> Tensor:
    return Tensor.uniform(op.dtype, op.shape, seed_of(op))


@rule("randn randn_like")
def randn(op: Op, _like: object, **_layout: object) -> Tensor:
    return Tensor.normal(wide(op.dtype), op.shape, seed_of(op))


@rule("uniform")
def uniform(op: Op, _like: Tensor, low: Value = 0.0, high: Value = 1.0, **_generator: object) -> Tensor:
    low, high = op.tensor(low, wide(op.dtype)), op.tensor(high, wide(op.dtype))
    return widened(rand(op, None)) * (high - low) + low


@rule("normal_functional")
def normal_like(op: Op, _like: Tensor, mean: Value = 0.0, deviation: Value = 1.0, **_generator: object) -> Tensor:
    return normal(op, mean, deviation)


@rule("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal(op: Op, mean: Value, deviation: Value = 1.0, _size: object = None, **_layout: object) -> Tensor:
    return randn(op, None) * op.tensor(deviation, wide(op.dtype)) + op.tensor(mean, wide(op.dtype))


@rule("bernoulli.p bernoulli.Tensor")
def bernoulli(op: Op, _like: Tensor, chance: Value, **_generator: object) -> Tensor:
    return Tensor.uniform("f32", op.shape, seed_of(op)).lt(op.tensor(chance, "f32"))


rule("randint")(lambda op, high, _size, **_: _integers(op, 0, high))
rule("randint.low")(lambda op, low, high, _size, **_: _integers(op, low, high))
rule("randint_like")(lambda op, _like, high, **_: _integers(op, 0, high))
rule("randint_like.low_dtype")(lambda op, _like, low, high, **_: _integers(op, low, high))


def _integers(op: Op, low: Value, high: Value) -> Tensor:
    if isinstance(low, int) and isinstance(high, int) and high - low > 2**48:
        raise Unsupported("a range too wide to cover evenly")
    low, high = op.tensor(low, "i64"), op.tensor(high, "i64")
    bits = seed_of(op).philox(op.positions(product(op.shape)).reshape(op.shape))
    return (bits & (2**63 - 1)) % (high - low) + low
