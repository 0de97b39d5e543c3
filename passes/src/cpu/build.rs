//! Builds the vector ops and the loops that nests, transposes and dots are made of.

use sateen_core::keywords::Combiner;
use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Scalar, Type, Value};
use sateen_dialects::{arith, memref, tile, vector};

/// Whether two sizes are surely equal.
pub fn is_same(x: Value, y: Value) -> bool {
    x == y || x.as_int().is_some_and(|size| Some(size) == y.as_int())
}

/// Whether the `valid` part of a tile of this shape surely includes `extent`.
pub fn reaches(valid: [Value; 2], shape: [i64; 2], extent: [Value; 2]) -> bool {
    (0..2).all(|side| is_same(valid[side], extent[side]) || valid[side].as_int() == Some(shape[side]))
}

/// An index as a sum of a value and a number. Accesses that differ only in the number then share one register, and LLVM
/// sees which of them are the same.
pub fn split_constant(b: Builder, index: Value) -> (Value, i64) {
    if let Some(number) = index.as_int() {
        return (b.index(0), number);
    }
    match index.op().and_then(Op::as_binary) {
        Some((arith::ADDI, x, y)) => match [x, y].map(|term| split_constant(b, term)) {
            [(_, 0), (_, 0)] => (index, 0),
            [(x, first), (y, second)] => (b.add(x, y), first.wrapping_add(second)),
        },
        Some((arith::MULI, x, y)) if let Some(factor) = y.as_int() => match split_constant(b, x) {
            (_, 0) => (index, 0),
            (x, number) => (b.mul(x, y), number.wrapping_mul(factor)),
        },
        _ => (index, 0),
    }
}

/// One element of a vector.
pub fn lane(b: Builder, vector: Value, position: i64) -> Value {
    b.emit(vector::Extract {
        source: vector,
        dynamic_position: &[],
        static_position: &[position],
        ty: vector.ty().element(),
    })
}

/// The lanes of `x` and then `y` at `positions`.
pub fn shuffle(b: Builder, x: Value, y: Value, positions: &[i64]) -> Value {
    b.emit(vector::Shuffle { v1: x, v2: y, mask: positions, ty: x.ty().vector(positions.len() as i64) })
}

/// 0, 1, 2 and so on, one number for each lane of `ty`, which may be a scalar.
pub fn lane_numbers(b: Builder, ty: Type) -> Value {
    let [lanes] = ty.shape()[..] else { return b.int(ty, 0) };
    let bytes = (0..lanes).flat_map(|lane| lane.to_le_bytes().into_iter().take(ty.scalar().bytes() as usize));
    let value = Attr::elements(ty, &bytes.collect::<Vec<_>>()).expect("there is a number for each lane");
    b.emit(arith::Constant { value, ty })
}

/// The mask of the first `count` of `lanes` lanes; a scalar for one lane.
pub fn lanes_below(b: Builder, lanes: i64, count: Value) -> Value {
    let ty = if lanes == 1 { b.ty(Scalar::I32) } else { b.ty(Scalar::I32).vector(lanes) };
    let count = b.resize(count, Scalar::I32);
    b.compare(Cmp::Lt, lane_numbers(b, ty), b.spread(count, ty))
}

/// A load under a mask that is mostly all set or all clear, as a concat's is. A masked load is slow on narrow elements,
/// and hundreds of times slower where the lanes that it skips are not mapped.
pub fn load_where(b: Builder, base: Value, start: Value, mask: Value) -> Value {
    let ty = mask.ty().with(base.scalar());
    b.if_else(b.any_lane(mask), &[ty], |b, any| {
        if !any {
            return vec![b.int(ty, 0)];
        }
        b.if_else(b.all_lanes(mask), &[ty], |b, all| vec![load_vector(b, base, start, (!all).then_some(mask), ty)])
    })[0]
}

/// A vector of type `ty` from `start` on, with zeros in the lanes that `mask` leaves out.
pub fn load_vector(b: Builder, base: Value, start: Value, mask: Option<Value>, ty: Type) -> Value {
    match mask {
        Some(mask) => b.emit(vector::MaskedLoad { base, indices: &[start], mask, pass_thru: b.int(ty, 0), ty }),
        None => b.emit(vector::Load { base, indices: &[start], ty }),
    }
}

/// One element of `base`.
pub fn load_scalar(b: Builder, base: Value, offset: Value) -> Value {
    b.emit(memref::Load { memref: base, indices: &[offset], ty: base.ty().element() })
}

/// Combines a vector's lanes by halving it.
pub fn reduce_lanes(b: Builder, combiner: Combiner, mut vector: Value) -> Value {
    let [mut lanes] = vector.ty().shape()[..] else { return vector };
    while lanes > 1 {
        lanes /= 2;
        let half = |start: i64| shuffle(b, vector, vector, &(start..start + lanes).collect::<Vec<_>>());
        vector = b.combine(combiner, half(0), half(lanes));
    }
    lane(b, vector, 0)
}

/// All of a tile, as an extent.
pub fn whole(b: Builder, value: Value) -> [Value; 2] {
    tile::shape(value).map(|size| b.index(size))
}

/// A loop, or its body alone if it is known to run once.
pub fn walk(b: Builder, [start, end]: [Value; 2], step: i64, body: impl FnOnce(Builder, Value)) {
    match start.as_int().zip(end.as_int()).map(|(start, end)| end - start) {
        Some(..=0) => {}
        Some(length) if length <= step => body(b, start),
        _ => b.for_each([start, end, b.index(step)], body),
    }
}
