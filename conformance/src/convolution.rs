//! Convolutions with both their gradients, in each of the ways that they are computed.

use sateen::{Convolution, DType, Tensor};

use crate::Check;
use crate::sample::{Axis, Data, Placement, Sample, Trial};

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    input: &'static [usize],
    weights: &'static [usize],
    /// The stride, the padding and the dilation.
    sliding: [i64; 3],
    is_bound: bool,
}

const fn case(name: &'static str, input: &'static [usize], weights: &'static [usize], sliding: [i64; 3]) -> Case {
    Case { name, input, weights, sliding, is_bound: false }
}

const CASES: [Case; 8] = [
    case("strided", &[2, 3, 7, 8], &[9, 3, 3, 3], [2, 1, 1]),
    case("few-positions", &[1, 5, 2, 3], &[10, 5, 3, 3], [1, 1, 1]),
    case("grouped-and-dilated", &[2, 4, 23], &[6, 2, 4], [4, 3, 6]),
    case("volume", &[1, 2, 4, 5, 3], &[3, 2, 2, 3, 1], [3, 1, 2]),
    case("depthwise", &[2, 11, 4, 13], &[11, 1, 3, 3], [1, 1, 1]),
    case("depthwise-and-strided", &[1, 9, 7, 10], &[9, 1, 3, 3], [2, 1, 1]),
    case("multiplier", &[2, 3, 9], &[6, 1, 3], [2, 0, 1]),
    Case { is_bound: true, ..case("winograd", &[1, 16, 6, 8], &[16, 16, 3, 3], [1, 0, 1]) },
];

/// The batch and the last axis are dynamic unless `is_static`.
fn trial(case: Case, is_static: bool) -> Trial {
    let mut sample = Sample::new(0);
    let last = case.input.len() - 1;
    let axis = |(at, &size): (usize, &usize)| Axis { size, is_static: is_static || (at != 0 && at != last) };
    let axes: Vec<_> = case.input.iter().enumerate().map(axis).collect();
    let x = sample.input(DType::F32, &axes, Data::Small, Placement::default());
    let axes: Vec<_> = case.weights.iter().copied().map(Axis::fixed).collect();
    let weights =
        sample.input(DType::F32, &axes, Data::Small, Placement { is_bound: case.is_bound, ..Placement::default() });
    let [stride, padding, dilation] = case.sliding;
    let groups = (case.input[1] / case.weights[1]) as i64;
    let options = Convolution::new().stride([stride]).padding([padding]).dilation([dilation]).groups(groups);
    let y = x.convolve(&weights, options.clone());
    // Signs keep the sums exact, and the gradient follows the result's layout as a real one does.
    let gradient: Tensor = y.gt(0.25).select(1.0, -1.0).convert(DType::F32);
    let mut results = vec![y];
    if !case.is_bound {
        results.push(gradient.convolve(&weights, options.clone().transposed([stride - 1])));
        results.push(x.convolve_weights(&gradient, case.weights[2..].to_vec(), options));
    }
    Trial { note: format!("with {}", sample.describe()), sample, results }
}

pub fn checks() -> impl Iterator<Item = Check> {
    let check = |case: Case| {
        Check::of_trials(format!("ops/convolution-{}", case.name), move || vec![trial(case, true), trial(case, false)])
    };
    CASES.into_iter().map(check)
}
