//! A fold as a sum, for each element of its result, over just the windows that hold it.
//!
//! Tap `t` of window `i` lands at `i * stride + t * dilation - padding`. The taps that can land at one position are
//! evenly spaced, and so are their windows, so the terms are counted without looking at any other tap.

use sateen_core::graph::{Kind, Slide};
use sateen_core::size::Size;
use sateen_dialects::ir::Value;

use super::flow::Flow;

/// How the windows of a fold overlap along one axis.
pub struct Overlap {
    /// The operand's axis that counts the windows, and the one that runs through each.
    pub axes: [usize; 2],
    taps: Size,
    padding: i64,
    /// Only every so many positions get a term.
    common: i64,
    /// The stride and the dilation without that factor.
    stride: i64,
    dilation: i64,
}

/// The greatest common divisor of `x` and `y`, and an `f` for which `f * x` is that, modulo `y`.
fn euclid(x: i64, y: i64) -> (i64, i64) {
    let [mut this, mut next] = [(x, 1), (y, 0)];
    while next.0 != 0 {
        let times = this.0 / next.0;
        [this, next] = [next, (this.0 - times * next.0, this.1 - times * next.1)];
    }
    this
}

fn remainder(x: &Size, y: i64) -> Size {
    x - x.div_floor(&y.into()) * y
}

impl Overlap {
    /// The most terms that one position has.
    pub fn terms(&self) -> Size {
        self.taps.div_ceil(&self.stride.into())
    }

    /// The window and the tap of a position's term. One of them is out of range if there is no such term.
    fn source(&self, position: &Size, term: &Size) -> [Size; 2] {
        let padded = position + self.padding;
        let reduced = padded.div_floor(&self.common.into());
        let phase = remainder(&reduced, self.stride);
        let inverse = euclid(self.dilation, self.stride).1.rem_euclid(self.stride);
        let (first, window) = if self.dilation == 1 || self.stride == 1 {
            (phase, reduced.div_floor(&self.stride.into()))
        } else {
            let first = remainder(&(phase * inverse), self.stride);
            // The numerator is kept from being negative.
            let lifted = &reduced + (Size::from(self.stride) - &first) * self.dilation;
            (first, lifted.div_floor(&self.stride.into()) - self.dilation)
        };
        let missed = remainder(&padded, self.common) * &self.taps;
        [window - term * self.dilation, first + term * self.stride + missed]
    }
}

impl Flow {
    /// One for each axis of the fold `node`.
    pub fn overlaps(&self, node: Value) -> Vec<Overlap> {
        let producer = &self.producers[&node];
        let Kind::Fold { axis, sliding } = &producer.kind else { unreachable!("it is a fold") };
        let first = self.axis(producer.input(), *axis);
        let overlap = |number: usize| {
            let Slide { stride, padding, dilation } = sliding.along(number);
            let axes = [first + number, self.shape(node).len() + number];
            let taps = self.shape(producer.input())[axes[1]].clone();
            let common = euclid(stride, dilation).0;
            Overlap { axes, taps, padding, common, stride: stride / common, dilation: dilation / common }
        };
        (0..producer.sizes.len()).map(overlap).collect()
    }

    /// The position in the operand of one term of the fold `node`.
    pub fn folded(&self, node: Value, point: &[Size]) -> Vec<Size> {
        let mut at = point.to_vec();
        for overlap in self.overlaps(node) {
            let [window, tap] = overlap.axes;
            [at[window], at[tap]] = overlap.source(&point[window], &point[tap]);
        }
        at
    }
}
