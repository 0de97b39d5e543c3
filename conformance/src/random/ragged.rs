//! The steps that sort or search, or work on groups of rows.

use sateen::{DType, Tensor};
use sateen_core::graph::Kind;
use sateen_core::keywords::Reduction;
use sateen_core::number::Number;

use super::step::{Generator, Item, count};
use crate::sample::{Axis, Data, Placement, Sample};

/// A new argument: the ends of some groups in an axis of `length`. Some are empty, and the last may stop short.
pub fn ends(sample: &mut Sample, dtype: DType, groups: Axis, length: usize) -> Tensor {
    let mut ends: Vec<_> = (0..groups.size).map(|_| sample.rng.usize(..=length + length / 2).min(length)).collect();
    ends.sort();
    sample.input_of(
        dtype,
        &[groups],
        ends.into_iter().map(|end| Number::Int(end as i64)).collect(),
        Placement::default(),
    )
}

impl Generator<'_> {
    /// The ends of `groups` groups in an axis of `length`.
    fn ends(&mut self, groups: Axis, length: usize) -> Tensor {
        let dtype = self.choose(&[DType::I32, DType::I64]);
        ends(self.sample, dtype, groups, length)
    }

    fn sort(&mut self, x: &Item) -> Option<Tensor> {
        let (position, axis) = self.position(x.axes.len())?;
        let kind = Kind::Sort { axis, descending: self.one_in(2), indices: self.one_in(2) };
        let size = x.axes[position].size;
        let top = Axis { size: self.choose(&[0, 1, 2, 5, size / 2, size]).min(size), is_static: self.one_in(2) };
        let top = self.one_in(2).then(|| self.dim(top));
        Some(x.tensor.apply(kind, &[], top.as_slice()))
    }

    fn search(&mut self, x: &Item) -> Option<Tensor> {
        let outer = if self.one_in(2) { x.axes.split_last()?.1 } else { &[] };
        let axes = [outer, &[self.axis(outer)]].concat();
        let sort = Kind::Sort { axis: -1, descending: false, indices: false };
        let sorted = self.fresh(x.dtype, &axes)?.tensor.apply(sort, &[], &[]);
        Some(sorted.apply(Kind::SearchSorted { right: self.one_in(2) }, &[&x.tensor], &[]))
    }

    fn bags(&mut self, x: &Item) -> Option<Tensor> {
        let [rows, columns] = x.axes[..] else { return None };
        let [length, bags] = [(); 2].map(|()| self.axis(&[columns]));
        let dtype = self.choose(&[DType::I64, DType::I32]);
        let indices = self.argument(dtype, &[length], Data::Indices(Some(rows.size).filter(|&rows| rows > 0)?))?;
        let ends = self.ends(bags, length.size);
        let kind = self.choose(&[Reduction::Sum, Reduction::Sum, Reduction::Mean, Reduction::Max]);
        let weights =
            if kind == Reduction::Sum && self.one_in(2) { self.partner(x.dtype, &[], &[length]) } else { None };
        let operands: Vec<_> =
            [&indices.tensor, &ends].into_iter().chain(weights.as_ref().map(|it| &it.tensor)).collect();
        Some(x.tensor.apply(Kind::EmbeddingBag(kind), &operands, &[]))
    }

    fn experts(&mut self, x: &Item) -> Option<Tensor> {
        let [rows, k] = x.axes[..] else { return None };
        let groups = Axis { size: self.choose(&[0, 1, 2, 3, 5]), is_static: self.one_in(2) };
        let columns = self.axis(&[groups, k]);
        (count(&x.axes) * columns.size <= 8 * self.limit).then_some(())?;
        let (batch, divided) = if self.one_in(3) { (vec![], k) } else { (vec![groups], rows) };
        let other = if self.one_in(2) {
            self.partner(x.dtype, &[], &[batch, vec![columns, k]].concat())?.tensor.swap_axes(-1, -2)
        } else {
            self.partner(x.dtype, &[], &[batch, vec![k, columns]].concat())?.tensor
        };
        Some(x.tensor.apply(Kind::GroupedMatmul, &[&other, &self.ends(groups, divided.size)], &[]))
    }

    pub fn ragged(&mut self, x: &Item) -> Option<Tensor> {
        self.choose(&[Self::sort, Self::sort, Self::search, Self::bags, Self::bags, Self::experts, Self::experts])(
            self, x,
        )
    }
}
