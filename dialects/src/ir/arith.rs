//! Arithmetic on scalars, vectors and tiles alike. Each method picks the integer or float op by its operands' type.
//!
//! Index arithmetic folds as it is built, so that static shapes leave no code behind.

use super::{Attr, Builder, Container, Scalar, Type, Value};
use crate::keywords::Combiner;

/// A comparison. On floats only `Ne` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Cmp {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

fn index(value: Value) -> Option<i64> {
    value.as_int().filter(|_| value.ty().container().is_none() && value.scalar() == Scalar::Index)
}

impl Builder {
    /// A constant of type `ty`, integer or float, in every element if it is shaped.
    pub fn int(self, ty: Type, value: i64) -> Value {
        if ty.scalar().is_float() {
            return self.float(ty, value as f64);
        }
        self.value("arith.constant", &[], ty, &[("value", Attr::int(ty, value))])
    }

    /// A float constant of type `ty`, in every element if it is shaped.
    pub fn float(self, ty: Type, value: f64) -> Value {
        self.value("arith.constant", &[], ty, &[("value", Attr::float(ty, value))])
    }

    /// A constant `index`.
    pub fn index(self, value: i64) -> Value {
        self.int(self.ty(Scalar::Index), value)
    }

    fn binary(self, [int, float]: [&str; 2], fold: fn(i64, i64) -> Option<i64>, x: Value, y: Value) -> Value {
        match index(x).zip(index(y)).and_then(|(x, y)| fold(x, y)) {
            Some(folded) => self.index(folded),
            None => self.apply(if x.scalar().is_float() { float } else { int }, &[x, y]),
        }
    }

    /// `x + y`.
    pub fn add(self, x: Value, y: Value) -> Value {
        match (index(x), index(y)) {
            (Some(0), _) => y,
            (_, Some(0)) => x,
            _ => self.binary(["arith.addi", "arith.addf"], i64::checked_add, x, y),
        }
    }

    /// `x - y`.
    pub fn sub(self, x: Value, y: Value) -> Value {
        if index(y) == Some(0) { x } else { self.binary(["arith.subi", "arith.subf"], i64::checked_sub, x, y) }
    }

    /// `x * y`.
    pub fn mul(self, x: Value, y: Value) -> Value {
        match (index(x), index(y)) {
            (Some(1), _) | (_, Some(0)) => y,
            (_, Some(1)) | (Some(0), _) => x,
            _ => self.binary(["arith.muli", "arith.mulf"], i64::checked_mul, x, y),
        }
    }

    /// `x / y`; integers are unsigned.
    pub fn div(self, x: Value, y: Value) -> Value {
        if index(y) == Some(1) { x } else { self.binary(["arith.divui", "arith.divf"], i64::checked_div, x, y) }
    }

    /// `x % y`; integers are unsigned.
    pub fn rem(self, x: Value, y: Value) -> Value {
        if index(y) == Some(1) {
            self.index(0)
        } else {
            self.binary(["arith.remui", "arith.remf"], i64::checked_rem, x, y)
        }
    }

    /// The unsigned `x / y`, rounded up.
    pub fn div_ceil(self, x: Value, y: Value) -> Value {
        self.div(self.add(x, self.sub(y, self.int(y.ty(), 1))), y)
    }

    /// The smaller operand, or NaN if either is; integers are signed.
    pub fn min(self, x: Value, y: Value) -> Value {
        self.binary(["arith.minsi", "arith.minimumf"], |x, y| Some(x.min(y)), x, y)
    }

    /// The larger operand, or NaN if either is; integers are signed.
    pub fn max(self, x: Value, y: Value) -> Value {
        self.binary(["arith.maxsi", "arith.maximumf"], |x, y| Some(x.max(y)), x, y)
    }

    /// `x * y + z`, with one rounding on floats.
    pub fn mul_add(self, x: Value, y: Value, z: Value) -> Value {
        if x.scalar().is_float() { self.apply("math.fma", &[x, y, z]) } else { self.add(self.mul(x, y), z) }
    }

    /// `x & y`.
    pub fn and(self, x: Value, y: Value) -> Value {
        self.apply("arith.andi", &[x, y])
    }

    /// `x | y`.
    pub fn or(self, x: Value, y: Value) -> Value {
        self.apply("arith.ori", &[x, y])
    }

    /// The complement of every bit.
    pub fn not(self, x: Value) -> Value {
        self.apply("arith.xori", &[x, self.int(x.ty(), -1)])
    }

    fn compare_as(self, name: &str, predicate: i64, x: Value, y: Value) -> Value {
        self.value(name, &[x, y], x.ty().with(Scalar::I1), &[("predicate", Attr::i64(self.at, predicate))])
    }

    /// Compares floats or signed integers.
    pub fn compare(self, cmp: Cmp, x: Value, y: Value) -> Value {
        if x.scalar().is_float() {
            self.compare_as("arith.cmpf", [1, 13, 4, 5, 2, 3][cmp as usize], x, y)
        } else {
            self.compare_as("arith.cmpi", cmp as i64, x, y)
        }
    }

    /// Compares unsigned integers.
    pub fn compare_unsigned(self, cmp: Cmp, x: Value, y: Value) -> Value {
        self.compare_as("arith.cmpi", [0, 1, 6, 7, 8, 9][cmp as usize], x, y)
    }

    /// `condition ? x : y`.
    pub fn select(self, condition: Value, x: Value, y: Value) -> Value {
        self.value("arith.select", &[condition, x, y], x.ty(), &[])
    }

    /// Whether any lane of a vector or scalar mask is set.
    pub fn any_lane(self, mask: Value) -> Value {
        self.reduce_lanes("#vector.kind<or>", mask)
    }

    /// Whether every lane of a vector or scalar mask is set.
    pub fn all_lanes(self, mask: Value) -> Value {
        self.reduce_lanes("#vector.kind<and>", mask)
    }

    fn reduce_lanes(self, kind: &str, mask: Value) -> Value {
        if mask.ty().container().is_none() {
            return mask;
        }
        let kind = Attr::parse(self.at, kind).expect("it is an attribute");
        self.value("vector.reduction", &[mask], self.ty(Scalar::I1), &[("kind", kind)])
    }

    /// Applies a cast op such as `arith.extf`, unless `x` has elements of type `to` already.
    pub fn cast(self, name: &str, x: Value, to: Scalar) -> Value {
        if x.scalar() == to { x } else { self.value(name, &[x], x.ty().with(to), &[]) }
    }

    /// Widens or narrows a float to a float, or a signed integer or index to another.
    pub fn resize(self, x: Value, to: Scalar) -> Value {
        let from = x.scalar();
        let name = match (from.is_float(), from.bits() < to.bits()) {
            _ if from == Scalar::Index || to == Scalar::Index => "arith.index_cast",
            (true, true) => "arith.extf",
            (true, false) => "arith.truncf",
            (false, true) => "arith.extsi",
            (false, false) => "arith.trunci",
        };
        self.cast(name, x, to)
    }

    /// Repeats `x` to the shape of `like`: a scalar to a vector or a tile, or a tile along its axes of size 1.
    pub fn spread(self, x: Value, like: Type) -> Value {
        let ty = like.with(x.scalar());
        match (x.ty().container(), like.container()) {
            _ if x.ty() == ty => x,
            (None, Some(Container::Tensor)) => self.value("tile.splat", &[x], ty, &[]),
            (_, Some(Container::Tensor)) => self.value("tile.broadcast", &[x], ty, &[]),
            _ => self.value("vector.broadcast", &[x], ty, &[]),
        }
    }

    /// The value that `combiner` leaves others unchanged by.
    pub fn identity(self, combiner: Combiner, ty: Type) -> Value {
        let lowest = -1_i64 << (ty.scalar().bits() - 1);
        match (combiner, ty.scalar().is_float()) {
            (Combiner::Sum | Combiner::UnsignedMax | Combiner::First, _) => self.int(ty, 0),
            (Combiner::Prod, _) => self.int(ty, 1),
            (Combiner::UnsignedMin, _) => self.int(ty, -1),
            (Combiner::Max, true) => self.float(ty, f64::NEG_INFINITY),
            (Combiner::Min, true) => self.float(ty, f64::INFINITY),
            (Combiner::Max, false) => self.int(ty, lowest),
            (Combiner::Min, false) => self.int(ty, !lowest),
        }
    }

    /// One step of a reduction.
    pub fn combine(self, combiner: Combiner, x: Value, y: Value) -> Value {
        match combiner {
            Combiner::Sum => self.add(x, y),
            Combiner::Prod => self.mul(x, y),
            Combiner::Max => self.max(x, y),
            Combiner::Min => self.min(x, y),
            Combiner::UnsignedMax => self.apply("arith.maxui", &[x, y]),
            Combiner::UnsignedMin => self.apply("arith.minui", &[x, y]),
            Combiner::First => x,
        }
    }
}
