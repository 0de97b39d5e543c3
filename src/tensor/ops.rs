//! The ops that are not elementwise.

use std::borrow::Cow;
use std::ops::{Bound, RangeBounds, RangeFull};

use sateen_core::graph::Kind;
use sateen_core::keywords::Reduction;
use sateen_core::source::Site;

use super::{Extent, Shape, Tensor};
use crate::DType;

/// The axes of a reduction: one number, an array of them, or `..` for all.
#[derive(Clone, Debug)]
pub struct Axes {
    /// Without a list, all of them.
    axes: Option<Vec<i64>>,
    keep: bool,
}

impl Axes {
    /// The same axes, left in the result with size 1.
    pub fn kept(axes: impl Into<Self>) -> Self {
        Self { keep: true, ..axes.into() }
    }
}

impl From<&[i64]> for Axes {
    fn from(axes: &[i64]) -> Self {
        Self { axes: Some(axes.into()), keep: false }
    }
}

impl<const N: usize> From<[i64; N]> for Axes {
    fn from(axes: [i64; N]) -> Self {
        axes[..].into()
    }
}

impl From<i64> for Axes {
    fn from(axis: i64) -> Self {
        [axis].into()
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { axes: None, keep: false }
    }
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $method:ident $reduction:ident)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(&self, axes: impl Into<Axes>) -> Self {
            self.counted(Reduction::$reduction).reduce(Reduction::$reduction, axes.into())
        }
    )*};
}

macro_rules! scans {
    ($($(#[$doc:meta])* $method:ident $reduction:ident)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(&self, axis: i64) -> Self {
            self.counted(Reduction::$reduction).apply(Kind::Scan { kind: Reduction::$reduction, axis }, &[], &[])
        }
    )*};
}

/// Views, indexing, reductions and layers. Outside `jit` a view shares its operand's memory.
impl Tensor {
    /// The same elements, in row-major order, under another shape. One size may be [`Dim::ANY`](super::Dim::ANY).
    #[track_caller]
    pub fn reshape(&self, shape: impl Into<Shape>) -> Self {
        let mut shape = shape.into();
        if let Some(axis) = shape.iter().position(|dim| matches!(dim.0, Extent::Any)) {
            shape.0[axis] = self.shape().count() / shape.count();
        }
        let (dims, sizes) = shape.split();
        self.apply(Kind::Reshape { dims }, &[], &sizes)
    }

    /// Repeats it along new leading axes and along axes of static size 1.
    #[track_caller]
    pub fn broadcast(&self, shape: impl Into<Shape>) -> Self {
        let (dims, sizes) = shape.into().split();
        self.apply(Kind::Broadcast { dims }, &[], &sizes)
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this.
    #[track_caller]
    pub fn transpose(&self, axes: impl AsRef<[i64]>) -> Self {
        self.apply(Kind::Transpose { axes: axes.as_ref().into() }, &[], &[])
    }

    /// Exchanges two axes.
    #[track_caller]
    pub fn swap_axes(&self, first: i64, second: i64) -> Self {
        let site = Site::caller();
        let position = |axis| self.axis(axis, "swap_axes", site);
        let positions = position(first).and_then(|first| Ok((first, position(second)?)));
        let mut axes: Vec<_> = (0..self.rank()).collect();
        match positions {
            Ok((first, second)) => axes.swap(first, second),
            Err(error) => return Self::poisoned(error),
        }
        self.transpose(axes)
    }

    /// Inserts an axis of size 1, which becomes axis `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: i64) -> Self {
        let mut shape = self.shape();
        let rank = self.rank() + 1;
        if !(-rank..rank).contains(&axis) {
            let site = Site::caller();
            let misplaced = || site.error(format!("unsqueeze has no place for axis {axis} in {self:?}"));
            return Self::poisoned(self.error().unwrap_or_else(misplaced));
        }
        shape.0.insert(axis.rem_euclid(rank) as usize, 1.into());
        self.reshape(shape)
    }

    /// A Python slice of one axis: negative bounds count from the end, and bounds are clamped.
    ///
    /// Clippy takes a literal such as `1..-1` for an empty range. Two slices cost no more than one.
    #[track_caller]
    pub fn slice(&self, axis: i64, range: impl RangeBounds<i64>) -> Self {
        self.slice_by(axis, range, 1)
    }

    /// Every `step`th element of a [`slice`](Self::slice).
    #[track_caller]
    pub fn slice_by(&self, axis: i64, range: impl RangeBounds<i64>, step: i64) -> Self {
        let after = |bound: i64| if bound == -1 { i64::MAX } else { bound.saturating_add(1) };
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => after(start),
            Bound::Unbounded => 0,
        };
        let stop = match range.end_bound() {
            Bound::Included(&last) => after(last),
            Bound::Excluded(&stop) => stop,
            Bound::Unbounded => i64::MAX,
        };
        self.apply(Kind::Slice { axis, start, stop, step }, &[], &[])
    }

    /// Joins tensors along an axis.
    #[track_caller]
    pub fn concat(pieces: impl IntoIterator<Item = impl AsRef<Self>>, axis: i64) -> Self {
        let pieces: Vec<_> = pieces.into_iter().collect();
        match &pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>()[..] {
            [first, rest @ ..] => first.apply(Kind::Concat { axis }, rest, &[]),
            [] => Self::poisoned(Site::caller().error("concat needs at least one tensor")),
        }
    }

    /// `numpy.take`: the slices at `indices` along an axis. An index outside `[-n, n)` makes the call fail.
    #[track_caller]
    pub fn gather(&self, axis: i64, indices: &Self) -> Self {
        self.apply(Kind::Gather { axis }, &[indices], &[])
    }

    reductions! {
        /// The sum, which is 0 over nothing. Booleans are counted, as `i64`.
        sum Sum
        /// The product, which is 1 over nothing. Booleans give `i64`.
        prod Prod
        /// The mean, which is NaN over nothing. Booleans give the share that holds, as `f64`.
        mean Mean
        /// The largest element, or NaN if there is one.
        max Max
        /// The smallest element, or NaN if there is one.
        min Min
        /// Whether any element holds.
        any Any
        /// Whether every element holds.
        all All
        /// The first position of the largest element along one axis, as `i64`. NaN counts as largest.
        argmax Argmax
        /// The first position of the smallest element along one axis, as `i64`. NaN counts as smallest.
        argmin Argmin
        /// The first element, which is 0 over nothing. Unlike a slice, it shares a kernel with other reductions.
        first First
    }

    /// This tensor in the type that NumPy gives `reduction` of it, if it holds booleans.
    #[track_caller]
    pub(super) fn counted(&self, reduction: Reduction) -> Cow<'_, Self> {
        let dtype = match reduction {
            Reduction::Sum | Reduction::Prod => DType::I64,
            Reduction::Mean => DType::F64,
            _ => return Cow::Borrowed(self),
        };
        if matches!(self.dtype(), Ok(DType::Bool)) { Cow::Owned(self.convert(dtype)) } else { Cow::Borrowed(self) }
    }

    /// The graph's op, which keeps the element type.
    #[track_caller]
    #[doc(hidden)]
    pub fn reduce(&self, kind: Reduction, Axes { axes, keep }: Axes) -> Self {
        let axes = axes.unwrap_or_else(|| (0..self.rank()).collect());
        self.apply(Kind::Reduce { kind, axes, keep_dims: keep }, &[], &[])
    }

    scans! {
        /// The running sum along an axis. Booleans are counted, as `i64`.
        cumsum Sum
        /// The running product along an axis. Booleans give `i64`.
        cumprod Prod
        /// The running maximum along an axis, which is NaN from the first NaN on.
        cummax Max
        /// The running minimum along an axis, which is NaN from the first NaN on.
        cummin Min
    }

    /// The matrix product over the last two axes. The others broadcast.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        self.apply(Kind::Matmul, &[other], &[])
    }

    /// The softmax along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: i64) -> Self {
        self.apply(Kind::Softmax { axis }, &[], &[])
    }

    /// The logarithm of the softmax along an axis, accurate both near 0 and where the softmax underflows.
    #[track_caller]
    pub fn log_softmax(&self, axis: i64) -> Self {
        self.apply(Kind::LogSoftmax { axis }, &[], &[])
    }

    /// Normalises the last axis to mean 0 and variance 1, then multiplies by `gain` and adds `bias`.
    #[track_caller]
    pub fn layer_norm(&self, gain: &Self, bias: &Self, epsilon: f64) -> Self {
        self.apply(Kind::LayerNorm { epsilon }, &[gain, bias], &[])
    }
}
