//! The ops that slide a window over a tensor: their attributes, and the sizes of their results.

use sateen_runtime::DType;

use super::indexing::{check_magnitude, given};
use super::infer::{Domain, Inference, Result, same_dtype};
use super::{Dim, Tensor};
use crate::ir::{Attr, Location, Op};
use crate::keywords::Reduction;
use crate::size::Size;

/// How a window moves. Each list has an entry for each axis, or one for all.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Sliding {
    pub stride: Vec<i64>,
    pub padding: Vec<i64>,
    pub dilation: Vec<i64>,
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Slide {
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

/// The attributes of `graph.pool`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// `max`, `argmax`, `sum` or `mean`.
    pub kind: Reduction,
    /// The window's size along each of the last axes.
    pub size: Vec<i64>,
    /// How the window moves.
    pub sliding: Sliding,
    /// Whether a last window may reach past the padding.
    pub ceil: bool,
    /// Whether a mean leaves the padding out of its count.
    pub skip_padding: bool,
}

impl Sliding {
    fn lists(&self) -> [(&'static str, &[i64]); 3] {
        [("stride", &self.stride), ("padding", &self.padding), ("dilation", &self.dilation)]
    }

    /// The entries for one of the window's axes.
    pub fn along(&self, axis: usize) -> Slide {
        let [stride, padding, dilation] = self.lists().map(|(_, list)| list[axis.min(list.len() - 1)]);
        Slide { stride, padding, dilation }
    }

    pub(super) fn read(op: Op) -> Option<Self> {
        let list = |name| op.attr(name)?.as_ints();
        Some(Self { stride: list("stride")?, padding: list("padding")?, dilation: list("dilation")? })
    }

    pub(super) fn attrs(&self, near: Location) -> Vec<(&'static str, Attr)> {
        self.lists().map(|(name, list)| (name, Attr::ints(near, list))).into()
    }

    fn check(&self, axes: usize) -> Result<()> {
        for ((name, list), least) in self.lists().into_iter().zip([1, 0, 1]) {
            if ![1, axes].contains(&list.len()) {
                return Err(format!("needs one {name}, or one for each of {axes} axes, but got {list:?}"));
            }
            if list.iter().any(|entry| !(least..1 << 31).contains(entry)) {
                return Err(format!("needs a {name} from {least} to 2^31 - 1, but got {list:?}"));
            }
        }
        Ok(())
    }
}

impl Pool {
    /// How far a window may reach past the padding: less than a stride, and it must start before the input ends.
    pub fn overhang(&self, axis: usize) -> i64 {
        let Slide { stride, padding, dilation } = self.sliding.along(axis);
        if self.ceil { (stride - 1).min((self.size[axis] - 1) * dilation - padding) } else { 0 }
    }

    pub(super) fn read(op: Op) -> Option<Self> {
        let [ceil, skip_padding] = ["ceil", "skip_padding"].map(|name| op.attr(name).is_some());
        let (kind, size) = (Reduction::of(op), op.attr("size")?.as_ints()?);
        Some(Self { kind, size, sliding: Sliding::read(op)?, ceil, skip_padding })
    }

    pub(super) fn attrs(&self, near: Location) -> Vec<(&'static str, Attr)> {
        let flags = [("ceil", self.ceil), ("skip_padding", self.skip_padding)].into_iter().filter(|flag| flag.1);
        let own = [self.kind.attr(near), ("size", Attr::ints(near, &self.size))];
        self.sliding.attrs(near).into_iter().chain(own).chain(flags.map(|flag| (flag.0, Attr::unit(near)))).collect()
    }
}

impl Inference {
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
        same_dtype(&[x, weights])?;
        if !(3..=5).contains(&x.dims.len()) || weights.dims.len() != x.dims.len() {
            return Err(format!("needs 3 to 5 axes on both sides, but got {} and {}", x.ty(), weights.ty()));
        }
        let (axes, [whole, shared]) = (x.dims.len() - 2, [&weights.dims[0], &weights.dims[1]]);
        sliding.check(axes)?;
        if ![0, axes].contains(&extra.len()) {
            return Err(format!("needs an output padding for each of {axes} axes, but got {}", extra.len()));
        }
        if groups < 1 {
            return Err(format!("needs at least one group, but got {groups}"));
        }
        check_magnitude(&shared.size, groups)?;
        let even = whole.size.div_floor(&groups.into()) * groups;
        self.require(&whole.size, true, &even, "cannot share {0} channels evenly among its groups")?;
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
            let (Slide { stride, padding, dilation }, size) = (pool.sliding.along(axis), Dim::fixed(size));
            let span = self.span(&size, dilation)?;
            self.require(&(2 * padding).into(), false, &span, "pads by {0} in all, more than its window spans ({1})")?;
            self.require(&1.into(), false, &dim.size, "needs at least one element on each axis, but got {1}")?;
            let padded = Dim::of(&dim.size + 2 * padding + pool.overhang(axis), &[dim]);
            *dim = self.windows(&padded, &size, stride, dilation)?;
        }
        Ok(Tensor { dtype: if pool.kind == Reduction::Argmax { DType::I64 } else { x.dtype }, dims })
    }
}
