//! The language that the algorithms are written in: lane-wise primitives on an abstract machine.
//!
//! One machine emits IR. Another, in the tests, evaluates the same primitives in Rust, so accuracy is
//! measured on the very sequence of operations that is compiled. Nothing here fuses or reorders.

use std::ops;

use sateen_dialects::ir::{Cmp, Scalar};

/// A lane-wise operation. Arithmetic is IEEE on floats and wraps on integers.
#[derive(Clone, Copy, Debug)]
pub enum Primitive {
    Add,
    Sub,
    Mul,
    Div,
    Neg,
    Fma,
    Sqrt,
    Abs,
    Floor,
    CopySign,
    /// The lesser operand, or the one that is not NaN.
    MinNumber,
    MaxNumber,
    /// The hardware's `2^x`: within 2 ULP, and free to flush a subnormal result.
    Exp2,
    /// The upper half of an unsigned product.
    MulHigh,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    LeadingZeros,
    /// Of floats or signed integers.
    Compare(Cmp),
    UnsignedLess,
    Select,
    Bitcast,
    /// Between float widths, between integer widths (unsigned), or from a signed integer to a float.
    Convert,
}

/// A machine's name for a value.
pub type Id = usize;

/// What the algorithms run on.
pub trait Machine {
    /// `value`, rounded to `kind`, in every lane.
    fn float(&self, kind: Scalar, value: f64) -> Id;
    /// `value`, wrapped to `kind`, in every lane.
    fn int(&self, kind: Scalar, value: i64) -> Id;
    fn kind(&self, value: Id) -> Scalar;
    fn apply(&self, primitive: Primitive, operands: &[Id], result: Scalar) -> Id;
    /// `rare(input)` in the lanes of `mask`, and `usual` in the others. If any lane needs it, `rare` runs
    /// on each lane in turn, which keeps its code small. It may use no outside value but its argument.
    fn patch(&self, mask: Id, input: Id, usual: Id, rare: &dyn Fn(Id) -> Id) -> Id;
    /// Applies `step` to `state` as long as `test` holds in any lane.
    fn repeat(&self, state: &[Id], test: &dyn Fn(&[Id]) -> Id, step: &dyn Fn(&[Id]) -> Vec<Id>) -> Vec<Id>;
}

/// A scalar or a vector on a machine. `>>` is the logical shift.
#[derive(Clone, Copy)]
pub struct Lanes<'m> {
    machine: &'m dyn Machine,
    id: Id,
}

/// Lanes, or a literal that takes the kind of the lanes beside it.
pub trait Operand<'m>: Copy {
    fn beside(self, other: Lanes<'m>) -> Lanes<'m>;
}

impl<'m> Operand<'m> for Lanes<'m> {
    fn beside(self, _: Lanes<'m>) -> Lanes<'m> {
        self
    }
}

impl<'m> Operand<'m> for f64 {
    fn beside(self, other: Lanes<'m>) -> Lanes<'m> {
        other.at(other.machine.float(other.kind(), self))
    }
}

impl<'m> Operand<'m> for i64 {
    fn beside(self, other: Lanes<'m>) -> Lanes<'m> {
        other.at(other.machine.int(other.kind(), self))
    }
}

macro_rules! unary_methods {
    ($($name:ident: $primitive:ident),*) => {$(
        pub fn $name(self) -> Self {
            self.apply(Primitive::$primitive, &[self], self.kind())
        }
    )*};
}

macro_rules! binary_methods {
    ($($name:ident: $primitive:ident),*) => {$(
        pub fn $name(self, other: impl Operand<'m>) -> Self {
            self.apply(Primitive::$primitive, &[self, other.beside(self)], self.kind())
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident: $primitive:expr),*) => {$(
        pub fn $name(self, other: impl Operand<'m>) -> Self {
            self.apply($primitive, &[self, other.beside(self)], Scalar::I1)
        }
    )*};
}

impl<'m> Lanes<'m> {
    pub fn new(machine: &'m dyn Machine, id: Id) -> Self {
        Self { machine, id }
    }

    pub fn id(self) -> Id {
        self.id
    }

    pub fn kind(self) -> Scalar {
        self.machine.kind(self.id)
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    fn apply(self, primitive: Primitive, operands: &[Self], result: Scalar) -> Self {
        let operands: Vec<Id> = operands.iter().map(|operand| operand.id).collect();
        self.at(self.machine.apply(primitive, &operands, result))
    }

    /// A literal of this value's kind.
    pub fn constant(self, value: impl Operand<'m>) -> Self {
        value.beside(self)
    }

    unary_methods!(sqrt: Sqrt, abs: Abs, floor: Floor, exp2: Exp2, leading_zeros: LeadingZeros);
    binary_methods!(copysign: CopySign, min_number: MinNumber, max_number: MaxNumber);
    binary_methods!(mul_high: MulHigh, shr_signed: ShiftRightSigned);
    comparisons!(equals: Primitive::Compare(Cmp::Eq), lt: Primitive::Compare(Cmp::Lt));
    comparisons!(gt: Primitive::Compare(Cmp::Gt), lt_unsigned: Primitive::UnsignedLess);

    /// `self * factor + addend`, rounded once.
    pub fn fma(self, factor: impl Operand<'m>, addend: impl Operand<'m>) -> Self {
        self.apply(Primitive::Fma, &[self, factor.beside(self), addend.beside(self)], self.kind())
    }

    /// `yes` where this mask is set, else `no`.
    pub fn select(self, yes: impl Operand<'m>, no: Self) -> Self {
        self.apply(Primitive::Select, &[self, yes.beside(no), no], no.kind())
    }

    /// A maximum that keeps a NaN in `self`, in the form that is one instruction on x86.
    pub fn at_least(self, bound: impl Operand<'m>) -> Self {
        let bound = bound.beside(self);
        bound.gt(self).select(bound, self)
    }

    /// A minimum that keeps a NaN in `self`, in the form that is one instruction on x86.
    pub fn at_most(self, bound: impl Operand<'m>) -> Self {
        let bound = bound.beside(self);
        bound.lt(self).select(bound, self)
    }

    pub fn bitcast(self, kind: Scalar) -> Self {
        self.apply(Primitive::Bitcast, &[self], kind)
    }

    /// A float's bits, as an integer.
    pub fn bits(self) -> Self {
        self.bitcast(match self.kind() {
            Scalar::F64 => Scalar::I64,
            Scalar::F32 => Scalar::I32,
            _ => Scalar::I16,
        })
    }

    pub fn convert(self, kind: Scalar) -> Self {
        if kind == self.kind() { self } else { self.apply(Primitive::Convert, &[self], kind) }
    }

    /// The polynomial with these coefficients, lowest power first, by Horner's rule.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let terms = coefficients.iter().rev().map(|&coefficient| self.constant(coefficient));
        terms.reduce(|sum, term| sum.fma(self, term)).unwrap_or_else(|| self.constant(0.0))
    }

    /// `self + self^3 P(self^2)`, with the coefficients of `P`.
    pub fn odd_series(self, coefficients: &[f64]) -> Self {
        let square = self * self;
        (self * square).fma(square.polynomial(coefficients), self)
    }

    /// See [`Machine::patch`]; `self` is the mask.
    pub fn patch(self, input: Self, usual: Self, rare: impl Fn(Self) -> Self) -> Self {
        self.at(self.machine.patch(self.id, input.id, usual.id, &|lane| rare(self.at(lane)).id))
    }

    /// See [`Machine::repeat`]. `step` also runs in lanes that are done, and must leave their results alone.
    pub fn repeat<const N: usize>(
        state: [Self; N],
        test: impl Fn([Self; N]) -> Self,
        step: impl Fn([Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let lanes = |ids: &[Id]| std::array::from_fn(|i| state[i].at(ids[i]));
        let test = |ids: &[Id]| test(lanes(ids)).id;
        let step = |ids: &[Id]| step(lanes(ids)).map(Self::id).to_vec();
        lanes(&state[0].machine.repeat(&state.map(Self::id), &test, &step))
    }
}

macro_rules! operators {
    ($($trait:ident $name:ident: $primitive:ident),*) => {$(
        impl<'m, T: Operand<'m>> ops::$trait<T> for Lanes<'m> {
            type Output = Self;

            fn $name(self, other: T) -> Self {
                self.apply(Primitive::$primitive, &[self, other.beside(self)], self.kind())
            }
        }
    )*};
}

operators!(Add add: Add, Sub sub: Sub, Mul mul: Mul, Div div: Div);
operators!(BitAnd bitand: And, BitOr bitor: Or, BitXor bitxor: Xor, Shl shl: ShiftLeft, Shr shr: ShiftRight);

impl ops::Neg for Lanes<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Primitive::Neg, &[self], self.kind())
    }
}

impl ops::Not for Lanes<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ -1
    }
}
