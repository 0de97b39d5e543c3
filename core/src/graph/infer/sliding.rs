//! The sizes of the results of the ops that slide a window over a tensor.

use super::indexing::{check_magnitude, given};
use super::{Inference, Result, same_dtype};
use crate::element::DType;
use crate::graph::{Dim, Pool, Slide, Sliding, Tensor};
use crate::keywords::{Domain, Reduction};
use crate::size::Size;

/// How many spatial axes a convolution of these two tensors has.
fn spatial_axes(x: &Tensor, y: &Tensor, sliding: &Sliding, groups: i64) -> Result<usize> {
    same_dtype(&[x, y])?;
    if !(3..=5).contains(&x.dims.len()) || y.dims.len() != x.dims.len() {
        return Err(format!("needs 3 to 5 axes on both sides, but got {} and {}", x.ty(), y.ty()));
    }
    if groups < 1 {
        return Err(format!("needs at least one group, but got {groups}"));
    }
    sliding.check(x.dims.len() - 2).map(|()| x.dims.len() - 2)
}

impl Inference {
    /// One group's share of `channels`.
    fn share(&mut self, channels: &Dim, groups: i64) -> Result<Dim> {
        let share = channels.size.div_floor(&groups.into());
        self.require(&channels.size, true, &(&share * groups), "cannot share {0} channels evenly among its groups")?;
        Ok(Dim::of(share, &[channels]))
    }

    /// The distance from the first element of a window to past its last.
    fn span(&mut self, size: &Dim, dilation: i64) -> Result<Size> {
        check_magnitude(&size.size, dilation)?;
        self.require(&1.into(), false, &size.size, "needs a window of at least one element, but got {1}")?;
        Ok((&size.size - 1) * dilation + 1)
    }

    /// How many windows fit in `whole`.
    pub(super) fn windows(&mut self, whole: &Dim, size: &Dim, step: i64, dilation: i64) -> Result<Dim> {
        if step < 1 || dilation < 1 {
            return Err(format!("needs a positive step and dilation, but got {step} and {dilation}"));
        }
        check_magnitude(&step.into(), 1).and(check_magnitude(&whole.size, 1))?;
        let span = self.span(size, dilation)?;
        self.require(&span, false, &whole.size, "cannot fit a window that spans {0} in size {1}")?;
        Ok(Dim::of((&whole.size - span + step).div_floor(&step.into()), &[whole, size]))
    }

    /// One axis of a transposed convolution's result.
    fn spread(&mut self, whole: &Dim, size: &Dim, slide: Slide, extra: &Dim) -> Result<Dim> {
        check_magnitude(&whole.size, slide.stride)?;
        self.require(&1.into(), false, &whole.size, "needs at least one element on each axis, but got {1}")?;
        self.require(&0.into(), false, &extra.size, "is given the negative output padding {1}")?;
        let reach = (&whole.size - 1) * slide.stride + self.span(size, slide.dilation)? + &extra.size;
        let length = reach - 2 * slide.padding;
        self.require(&1.into(), false, &length, "has so much padding that it leaves size {1}")?;
        Ok(Dim::of(length, &[whole, size, extra]))
    }

    pub(super) fn convolve(
        &mut self,
        x: &Tensor,
        weights: &Tensor,
        sliding: &Sliding,
        groups: i64,
        extra: &[Size],
    ) -> Result<Vec<Dim>> {
        let axes = spatial_axes(x, weights, sliding, groups)?;
        let [whole, shared] = [&weights.dims[0], &weights.dims[1]];
        if ![0, axes].contains(&extra.len()) {
            return Err(format!("needs an output padding for each of {axes} axes, but got {}", extra.len()));
        }
        check_magnitude(&shared.size, groups)?;
        self.share(whole, groups)?;
        let all = Dim::of(&shared.size * groups, &[shared]);
        let (inputs, outputs) = if extra.is_empty() { (&all, whole) } else { (whole, &all) };
        self.same(&x.dims[1], inputs, "has {0} channels, but weights for {1}")?;
        let mut dims = vec![x.dims[0].clone(), outputs.clone()];
        for (axis, (whole, size)) in x.dims[2..].iter().zip(&weights.dims[2..]).enumerate() {
            let slide = sliding.along(axis);
            dims.push(match extra.get(axis) {
                Some(extra) => self.spread(whole, size, slide, &given(extra))?,
                None => {
                    let padded = Dim::of(&whole.size + 2 * slide.padding, &[whole]);
                    self.windows(&padded, size, slide.stride, slide.dilation)?
                }
            });
        }
        Ok(dims)
    }

    pub(super) fn convolve_weights(
        &mut self,
        x: &Tensor,
        gradient: &Tensor,
        sliding: &Sliding,
        groups: i64,
        window: &[Size],
    ) -> Result<Vec<Dim>> {
        let axes = spatial_axes(x, gradient, sliding, groups)?;
        if window.len() != axes {
            return Err(format!("needs a size for each of {axes} axes, but got {}", window.len()));
        }
        self.same(&x.dims[0], &gradient.dims[0], "has a batch of {0}, but a gradient for {1}")?;
        self.share(&gradient.dims[1], groups)?;
        let mut dims = vec![gradient.dims[1].clone(), self.share(&x.dims[1], groups)?];
        for (axis, size) in window.iter().map(given).enumerate() {
            let slide = sliding.along(axis);
            let [whole, positions] = [x, gradient].map(|tensor| &tensor.dims[2 + axis]);
            let padded = Dim::of(&whole.size + 2 * slide.padding, &[whole]);
            let count = self.windows(&padded, &size, slide.stride, slide.dilation)?;
            self.require(&1.into(), false, &positions.size, "needs at least one element on each axis, but got {1}")?;
            self.require(&positions.size, false, &count.size, "has a gradient for {0} windows, but only {1} fit")?;
            dims.push(size);
        }
        Ok(dims)
    }

    pub(super) fn fold(&mut self, x: &Tensor, axis: i64, sliding: &Sliding, lengths: &[Size]) -> Result<Vec<Dim>> {
        let first = x.axis(axis)?;
        if lengths.is_empty() || first + 2 * lengths.len() > x.dims.len() {
            return Err(format!("cannot fold {} axes of {} from axis {axis} on", lengths.len(), x.ty()));
        }
        sliding.check(lengths.len())?;
        let mut dims = x.dims.clone();
        let window = dims.split_off(x.dims.len() - lengths.len());
        for (axis, (length, size)) in lengths.iter().zip(&window).enumerate() {
            self.span(size, sliding.along(axis).dilation)?;
            check_magnitude(length, 1)?;
            self.require(&0.into(), false, length, "is given the negative length {1}")?;
            dims[first + axis] = given(length);
        }
        Ok(dims)
    }

    pub(super) fn pool(&mut self, x: &Tensor, pool: &Pool) -> Result<Tensor> {
        match pool.kind {
            Reduction::Mean => Domain::Floats.check(x.dtype)?,
            Reduction::Max | Reduction::Argmax | Reduction::Sum => {}
            other => return Err(format!("takes max, argmax, sum or mean, but got {}", other.word())),
        }
        if !(1..=x.dims.len()).contains(&pool.size.len()) {
            return Err(format!("cannot slide a window of {} axes over {}", pool.size.len(), x.ty()));
        }
        pool.sliding.check(pool.size.len())?;
        let mut dims = x.dims.clone();
        for (axis, (dim, &size)) in dims[x.dims.len() - pool.size.len()..].iter_mut().zip(&pool.size).enumerate() {
            let Slide { stride, padding, dilation } = pool.sliding.along(axis);
            let size = Dim::fixed(size);
            let span = self.span(&size, dilation)?;
            self.require(&(2 * padding).into(), false, &span, "pads by {0} in all, more than its window spans ({1})")?;
            self.require(&1.into(), false, &dim.size, "needs at least one element on each axis, but got {1}")?;
            let padded = Dim::of(&dim.size + 2 * padding + pool.overhang(axis), &[dim]);
            *dim = self.windows(&padded, &size, stride, dilation)?;
        }
        Ok(Tensor { dtype: if pool.kind == Reduction::Argmax { DType::I64 } else { x.dtype }, dims })
    }
}
