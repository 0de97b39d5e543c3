//! `lgamma` and `digamma`, with the errors that the manual allows them.

use std::f64::consts::PI;

use sateen_core::element::DType;
use sateen_core::number::Format;

use crate::Element::{self, Float, Unknown};
use crate::element::working;

/// The promised 4 ULP, and two for the `f64` function that stands in for the truth.
const ULPS: f64 = 6.0;
/// `lgamma` falls up to the first of these, and rises from the second.
const LEAST: [f64; 2] = [1.461, 1.462];
/// `B(2k) / 2k`, for Bernoulli's numbers `B`.
const SERIES: [f64; 6] = [1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0, 1.0 / 132.0, -691.0 / 32760.0];

/// An error of `ULPS` in the larger of 1 and `size`.
fn slack(size: f64, dtype: DType) -> f64 {
    ULPS * Format::of(working(dtype)).spacing(2.0 * size.abs().max(1.0))
}

pub fn lgamma(x: Element, dtype: DType) -> Element {
    match (x, x.point()) {
        (_, Some(x)) if x < -0.5 && x != x.round() => {
            let value = libm::lgamma(x);
            Element::exactly(value).give_or_take(slack(value.abs().max(libm::lgamma(-x)), dtype)).outward(dtype)
        }
        (_, Some(_)) => x.map(libm::lgamma).off_by(ULPS, dtype),
        (Float(low, high), _) if low > 0.0 && (high < LEAST[0] || low > LEAST[1]) => {
            x.map(libm::lgamma).off_by(ULPS, dtype)
        }
        _ => Unknown,
    }
}

/// By the recurrence up to 20, and then the asymptotic series.
fn positive_digamma(x: f64) -> f64 {
    let steps = (20.0 - x).clamp(0.0, 20.0).ceil();
    let far = x + steps;
    let series = SERIES.iter().rev().fold(0.0, |sum, term| (sum + term) / (far * far));
    (0..steps as u8).rev().fold(libm::log(far) - 0.5 / far - series, |sum, step| sum - 1.0 / (x + f64::from(step)))
}

pub fn digamma(x: Element, dtype: DType) -> Element {
    match (x, x.point()) {
        (_, Some(x)) if x < 0.0 && x == x.round() => Element::exactly(f64::NAN),
        (_, Some(x)) if x < 0.0 => {
            let [direct, cotangent] = [positive_digamma(1.0 - x), PI / libm::tan(PI * (x - x.round()))];
            let value = Element::exactly(direct - cotangent);
            if cotangent.is_infinite() {
                value
            } else {
                value.give_or_take(slack(direct.max(cotangent.abs()), dtype)).outward(dtype)
            }
        }
        (_, Some(x)) if x == 0.0 || !x.is_finite() => Element::exactly(if x == 0.0 { -1.0 / x } else { x }),
        // The recurrence cancels near the function's zero, so its own error there is absolute.
        (Float(low, _), _) if low > 0.0 => {
            x.map(positive_digamma).give_or_take(slack(1.0, DType::F64)).off_by(ULPS, dtype)
        }
        _ => Unknown,
    }
}
