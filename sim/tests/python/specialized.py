"""A matmul with a producer warp, in Gluon, the part of Triton that leaves warps and barriers to the author."""

# mypy: allow-untyped-decorators

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

SIDE, STAGES = gl.constexpr(64), gl.constexpr(2)
LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.jit
def produce(a: tma.tensor_descriptor, b: tma.tensor_descriptor, ring: gl.tuple, steps: gl.tensor) -> None:
    lefts, rights, full, empty = ring
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(empty.index(slot), step // STAGES % 2 ^ 1)
        mbarrier.expect(full.index(slot), 4 * SIDE * SIDE)
        tma.async_load(a, [gl.program_id(0) * SIDE, step * SIDE], full.index(slot), lefts.index(slot))
        tma.async_load(b, [step * SIDE, 0], full.index(slot), rights.index(slot))


@gluon.jit
def consume(out: tma.tensor_descriptor, ring: gl.tuple, steps: gl.tensor) -> None:
    lefts, rights, full, empty = ring
    total = gl.zeros([SIDE, SIDE], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIDE, 16]))
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES % 2)
        total = hopper.warpgroup_mma(lefts.index(slot), rights.index(slot), total)
        mbarrier.arrive(empty.index(slot))
    staged = gl.allocate_shared_memory(gl.float16, [SIDE, SIDE], out.layout, total.to(gl.float16))
    hopper.fence_async_shared()
    tma.async_store(out, [gl.program_id(0) * SIDE, 0], staged)
    tma.store_wait(0)


@gluon.jit
def specialized_matmul(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
) -> None:
    """Each block takes one tile of rows, and all of at most a tile of columns."""
    lefts = gl.allocate_shared_memory(gl.float16, [STAGES, SIDE, SIDE], a.layout)
    rights = gl.allocate_shared_memory(gl.float16, [STAGES, SIDE, SIDE], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    ring, steps = (lefts, rights, full, empty), gl.cdiv(k, SIDE)
    gl.warp_specialize([(consume, (out, ring, steps)), (produce, (a, b, ring, steps))], [1], [24])
