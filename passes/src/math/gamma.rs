//! `lgamma` and `digamma`. The `math` dialect has neither, so they are written in its other functions.
//!
//! A small argument is moved by whole numbers to a polynomial that has the function's zero as a factor, and a large one
//! takes Stirling's series. A negative one is reflected, which keeps only the absolute error small near its zeros.

use std::f64::consts::PI;

use sateen_dialects::ir::{Builder, Cmp, Scalar, Value};
use sateen_dialects::{arith, math};

use super::coefficients::{F32, F64};
use super::constants::Constants;

/// Where the asymptotic series take over, as `scripts/fit_polynomials.py` assumes.
const LARGE: u8 = 8;
/// `log(2 pi) / 2 - 1 / 2`.
const STIRLING: f64 = 0.418_938_533_204_672_7;

/// Arithmetic on floats of one type.
#[derive(Clone, Copy)]
struct Floats {
    b: Builder,
    like: Value,
}

impl Floats {
    fn constants(self) -> &'static Constants {
        if self.like.scalar() == Scalar::F32 { &F32 } else { &F64 }
    }

    fn number(self, value: f64) -> Value {
        self.b.float(self.like.ty(), value)
    }

    fn is(self, x: Value, cmp: Cmp, bound: f64) -> Value {
        self.b.compare(cmp, x, self.number(bound))
    }

    fn less(self, x: Value, number: f64) -> Value {
        self.b.sub(x, self.number(number))
    }

    fn polynomial(self, x: Value, coefficients: &[f64]) -> Value {
        let terms = coefficients.iter().rev().map(|&coefficient| self.number(coefficient));
        terms.reduce(|sum, term| self.b.mul_add(sum, x, term)).expect("it has a term")
    }

    /// What is left of `x` after the nearest whole number, times pi, and whether nothing is.
    fn angle(self, x: Value) -> (Value, Value) {
        let whole = self.b.unary(math::ROUNDEVEN, x);
        (self.b.mul(self.b.sub(x, whole), self.number(PI)), self.b.compare(Cmp::Eq, x, whole))
    }
}

/// The logarithm of the magnitude of the gamma function.
pub fn lgamma(b: Builder, x: Value) -> Value {
    let f = Floats { b, like: x };
    let constants = f.constants();
    let one = f.number(1.0);
    let is_reflected = f.is(x, Cmp::Lt, -0.5);
    let size = b.unary(math::ABSF, x);
    let y = b.select(is_reflected, size, x);
    let is_large = f.is(y, Cmp::Ge, LARGE.into());

    let whole = b.unary(math::ROUNDEVEN, y);
    let is_tiny = f.is(whole, Cmp::Eq, 0.0);
    let u = b.sub(y, whole);
    let slopes = [constants.lgamma_near_one, constants.lgamma_near_two].map(|slope| f.polynomial(u, slope));
    let near = b.mul(u, b.select(f.is(whole, Cmp::Le, 1.0), slopes[0], slopes[1]));
    let factors =
        (1..LARGE - 1).map(f64::from).map(|step| b.select(f.is(whole, Cmp::Ge, step + 2.0), f.less(y, step), one));
    let product = factors.reduce(|x, y| b.mul(x, y)).expect("there are some");
    let logarithm = b.unary(math::LOG, b.select(b.or(is_tiny, is_large), size, product));
    let small = b.select(is_tiny, b.sub(near, logarithm), b.add(near, logarithm));

    let inverse = b.div(one, y);
    let series = b.mul_add(inverse, f.polynomial(b.mul(inverse, inverse), constants.lgamma_tail), f.number(STIRLING));
    let direct = b.select(is_large, b.mul_add(f.less(y, 0.5), f.less(logarithm, 1.0), series), small);

    let (angle, is_pole) = f.angle(x);
    let sine = b.mul(b.unary(math::ABSF, b.unary(math::SIN, angle)), b.mul(size, f.number(1.0 / PI)));
    let reflected = b.unary(arith::NEGF, b.add(b.unary(math::LOG, sine), direct));
    b.select(is_reflected, b.select(is_pole, f.number(f64::INFINITY), reflected), direct)
}

/// The derivative of `lgamma`. It is infinite at the zeros, and NaN at the other poles.
pub fn digamma(b: Builder, x: Value) -> Value {
    let f = Floats { b, like: x };
    let constants = f.constants();
    let [zero, one] = [0.0, 1.0].map(|number| f.number(number));
    let is_reflected = f.is(x, Cmp::Lt, 0.0);
    let y = b.select(is_reflected, b.sub(one, x), x);
    let inverse = b.div(one, y);

    // The steps down add `1 / (y - 1) + 1 / (y - 2) + ...`, which is kept as one fraction.
    let is_tiny = f.is(y, Cmp::Lt, 1.0);
    let mut z = b.select(is_tiny, b.add(y, one), y);
    let mut numerator = zero;
    let mut denominator = one;
    for step in (1..LARGE - 1).map(f64::from) {
        let is_taken = f.is(y, Cmp::Ge, step + 1.5);
        let lower = f.less(y, step);
        z = b.select(is_taken, lower, z);
        numerator = b.select(is_taken, b.mul_add(numerator, lower, denominator), numerator);
        denominator = b.select(is_taken, b.mul(denominator, lower), denominator);
    }
    let steps = b.select(is_tiny, b.unary(arith::NEGF, inverse), b.div(numerator, denominator));
    let distance = constants.digamma_zero.iter().fold(z, |distance, &part| f.less(distance, part));
    let small = b.mul_add(distance, f.polynomial(f.less(z, 1.75), constants.digamma), steps);

    let series = b.mul_add(inverse, f.polynomial(b.mul(inverse, inverse), constants.digamma_tail), f.number(0.5));
    let large = b.sub(b.unary(math::LOG, y), b.mul(inverse, series));
    let direct = b.select(f.is(y, Cmp::Ge, LARGE.into()), large, small);

    let (angle, is_pole) = f.angle(x);
    let reflected = b.sub(direct, b.div(f.number(PI), b.unary(math::TAN, angle)));
    b.select(is_reflected, b.select(is_pole, f.number(f64::NAN), reflected), direct)
}
