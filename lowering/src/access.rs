//! A lane's access to memory on a GPU, in the terms that both vendors' instructions take.

use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Scalar, Type, Value};
use sateen_dialects::tile::ZEROED;
use sateen_passes::gpu::{bytes, int32};

use crate::ops::{advance, bitcast, llvm_type};

/// Both vendors number global and shared memory alike.
pub const GLOBAL: &str = "!llvm.ptr<1>";
pub const SHARED_SPACE: i64 = 3;

/// The operands of a lane's access to memory.
pub struct Access {
    /// The base moved on by the origin, so the same in all lanes.
    pub start: Value,
    pub offset: Value,
    pub displacement: i64,
    pub condition: Option<Value>,
    pub limit: Option<Value>,
    /// Whether a read that is not made gives 0.
    pub is_zeroed: bool,
}

impl Access {
    pub fn of(b: Builder, op: Op) -> Self {
        let guards = op.operands().split_off(match op.name() {
            "tile.write" => 4,
            "tile.transfer" => 6,
            _ => 3,
        });
        let guard = |scalar| guards.iter().copied().find(|guard| guard.scalar() == scalar);
        Self {
            start: advance(b, op.operand(0), b.resize(op.operand(1), Scalar::I64)),
            offset: op.operand(2),
            displacement: op.int("displacement").unwrap_or(0),
            condition: guard(Scalar::I1),
            limit: guard(Scalar::I32),
            is_zeroed: op.attr(ZEROED).is_some(),
        }
    }

    /// The condition and the limit as one predicate, if there is either.
    pub fn predicate(&self, b: Builder) -> Option<Value> {
        let below =
            |limit| b.compare(Cmp::Lt, b.add(b.resize(self.offset, Scalar::I32), int32(b, self.displacement)), limit);
        self.condition.into_iter().chain(self.limit.map(below)).reduce(|x, y| b.and(x, y))
    }

    /// Whether it goes to global memory.
    pub fn is_global(&self, b: Builder) -> bool {
        self.start.ty() == llvm_type(b, GLOBAL)
    }

    /// The address without its displacement.
    pub fn lane_start(&self, b: Builder) -> Value {
        let offset = if self.is_global(b) { b.cast("arith.extui", self.offset, Scalar::I64) } else { self.offset };
        advance(b, self.start, offset)
    }

    /// The whole address.
    pub fn pointer(&self, b: Builder) -> Value {
        advance(b, self.lane_start(b), int32(b, self.displacement))
    }

    /// A plain load, in a branch if it has a condition.
    pub fn load(&self, b: Builder, ty: Type) -> Value {
        let (pointer, words) = (self.pointer(b), words(ty));
        let load = |b: Builder| b.value("llvm.load", &[pointer], words, &[alignment(b, ty)]);
        let unspecified = |b: Builder| match self.is_zeroed {
            true => b.int(words, 0),
            false => b.apply("llvm.freeze", &[b.value("llvm.mlir.poison", &[], words, &[])]),
        };
        let loaded = match self.predicate(b) {
            Some(condition) => {
                b.if_else(condition, &[words], |b, taken| vec![if taken { load(b) } else { unspecified(b) }])[0]
            }
            None => load(b),
        };
        bitcast(b, loaded, ty)
    }

    /// A plain store, in a branch if it has a condition.
    pub fn store(&self, b: Builder, value: Value) {
        let operands = [bitcast(b, value, words(value.ty())), self.pointer(b)];
        let store = |b: Builder| _ = b.op("llvm.store", &operands, &[], &[alignment(b, value.ty())]);
        match self.predicate(b) {
            Some(condition) => b.when(condition, store),
            None => store(b),
        }
    }
}

/// Where a `tile.transfer` writes, given its offset there.
pub fn destination(b: Builder, transfer: Op, offset: Value) -> Value {
    let displacement = int32(b, transfer.int("to_displacement").unwrap_or(0));
    let steps = [b.resize(transfer.operand(4), Scalar::I64), offset, displacement];
    steps.into_iter().fold(transfer.operand(3), |pointer, step| advance(b, pointer, step))
}

/// The type in which `ty` moves: small elements travel packed into 32-bit words.
pub fn words(ty: Type) -> Type {
    match bytes(ty) {
        _ if ty.scalar().bytes() >= 4 => ty,
        size @ ..=4 => ty.element().with(Scalar::integer(8 * size as u32).expect("sizes are powers of two")),
        size => ty.with(Scalar::I32).vector(size / 4),
    }
}

fn alignment(b: Builder, ty: Type) -> (&'static str, Attr) {
    ("alignment", Attr::i64(b.at, bytes(ty)))
}
