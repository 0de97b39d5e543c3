//! The steps that read or write at computed positions, or slide a window.

use sateen::{Combine, Convolution, DType, Dim, Fold, Operand, Pool, Tensor};
use sateen_core::graph::Kind;
use sateen_core::keywords::Reduction;

use super::step::{Generator, Item, ONE, count};
use crate::sample::{Axis, Data};

impl Generator<'_> {
    /// `size` as a number or as an expression.
    fn size(&mut self, size: usize) -> Dim {
        let is_static = self.one_in(2);
        self.dim(Axis { size, is_static })
    }

    /// A start that is at most `last`.
    fn start(&mut self, last: usize) -> Option<Operand> {
        let start = self.below(last + 1);
        if !self.one_in(3) {
            return Some(self.size(start).into());
        }
        let computed = self.earlier(|item| item.dtype == DType::I64 && item.axes.is_empty());
        let index = computed.or_else(|| self.argument(DType::I64, &[], Data::Indices(100)))?;
        Some((index.tensor.abs() % (last + 1)).into())
    }

    /// A value like `x`, but with `axis` at `position`.
    fn alongside(&mut self, x: &Item, position: usize, axis: Axis) -> Option<Item> {
        let axes = [&x.axes[..position], &[axis], &x.axes[position + 1..]].concat();
        self.partner(x.dtype, &[], &axes).filter(|item| item.axes.len() == axes.len())
    }

    /// Indices below `size` that broadcast to `axes`, and have their rank.
    fn positions(&mut self, axes: &[Axis], size: usize) -> Option<Tensor> {
        let axes: Vec<_> = axes.iter().map(|&axis| if self.one_in(2) { ONE } else { axis }).collect();
        let dtype = self.choose(&[DType::I64, DType::I32, DType::U8]);
        let indices = self.argument(dtype, &axes, Data::Indices(Some(size).filter(|&size| size > 0)?))?.tensor;
        Some(match size % 4 {
            2 => indices.in_range(size, true, "a position is out of range"),
            3 => indices.asserting(&indices.convert(DType::I64).lt(Dim::from(size)), "a position is too large"),
            _ => indices,
        })
    }

    fn list(&mut self, length: usize, entries: &[i64]) -> Vec<i64> {
        (0..length).map(|_| self.choose(entries)).collect()
    }

    /// `x` if it has 3 to 5 axes, and else a new value that has.
    fn image(&mut self, x: &Item) -> Option<Item> {
        if x.axes.len() >= 3 {
            return Some(x.clone());
        }
        let mut sizes = vec![self.choose(&[0, 1, 1, 1, 2, 3]), self.choose(&[1, 2, 3, 4, 6, 16, 18])];
        let axes = self.choose(&[1, 2, 2, 3]);
        sizes.extend(self.list(axes, &[1, 3, 4, 5, 8, 17]).into_iter().map(|size| size as usize));
        let is_static = self.one_in(2);
        let axes: Vec<_> =
            sizes.into_iter().map(|size| Axis { size, is_static: is_static || self.one_in(2) }).collect();
        self.fresh(x.dtype, &axes)
    }

    fn convolve(&mut self, x: &Item) -> Option<Tensor> {
        let axes = x.axes.len() - 2;
        let channels = x.axes[1].size;
        let is_transposed = self.one_in(3);
        let groups = self.choose(&[1, 1, 1, 2, 3, channels.max(1)]);
        let outputs = self.choose(&[1, 2, 3, 17]);
        let mut sizes = if is_transposed { vec![channels, outputs] } else { vec![outputs * groups, channels / groups] };
        sizes.extend(self.list(axes, &[1, 2, 3, 3]).into_iter().map(|size| size as usize));
        let shape: Vec<_> = sizes.into_iter().map(|size| Axis { size, is_static: !self.one_in(6) }).collect();
        (count(&x.axes) * count(&shape[2..]) * outputs <= 16 * self.limit).then_some(())?;
        let mut options = Convolution::default().groups(groups as i64).stride(self.list(axes, &[1, 1, 2, 3]));
        options = options.padding(self.list(axes, &[0, 1, 1, 3])).dilation(self.list(axes, &[1, 1, 2]));
        if is_transposed {
            let extra = self.list(axes, &[0, 0, 1]);
            options = options.transposed(extra.into_iter().map(|size| self.size(size as usize)).collect::<Vec<_>>());
        }
        let result = x.tensor.convolve(&self.fresh(x.dtype, &shape)?.tensor, options.clone());
        if !self.one_in(4) {
            return Some(result);
        }
        let window: Vec<_> = shape[2..].iter().map(|&axis| self.dim(axis)).collect();
        Some(x.tensor.convolve_weights(&result, window, options))
    }

    fn fold(&mut self, x: &Item) -> Tensor {
        let axes = if x.axes.len() > 3 && self.one_in(2) { 2 } else { 1 };
        let first = self.below(x.axes.len() - 2 * axes + 1);
        let lengths: Vec<_> =
            self.list(axes, &[1, 4, 6, 13]).into_iter().map(|size| self.size(size as usize)).collect();
        let options = Fold::new(self.list(axes, &[1, 2, 2, 3, 4])).padding(self.list(axes, &[0, 1, 3]));
        x.tensor.fold(first as i64, lengths, options.dilation(self.list(axes, &[1, 1, 2, 3])))
    }

    fn pool(&mut self, x: &Item) -> Tensor {
        let axes = if self.one_in(4) { 1 } else { x.axes.len() - 2 };
        let mut pool = Pool::new(self.list(axes, &[1, 2, 3, 3])).stride(self.list(axes, &[1, 2, 3]));
        pool = pool.padding(self.list(axes, &[0, 0, 1])).dilation(self.list(axes, &[1, 1, 2]));
        pool = if self.one_in(2) { pool.ceil() } else { pool };
        pool = if self.one_in(2) { pool.skip_padding() } else { pool };
        self.choose(&[Tensor::max_pool, Tensor::argmax_pool, Tensor::sum_pool, Tensor::avg_pool])(&x.tensor, pool)
    }

    pub fn indexing(&mut self, x: &Item) -> Option<Tensor> {
        let (position, axis) = self.position(x.axes.len())?;
        let tensor = &x.tensor;
        let size = x.axes[position].size;
        let part =
            Axis { size: self.choose(&[0, 1, 1, size / 2, size / 2, size]).min(size), is_static: self.one_in(2) };
        Some(match self.below(20) {
            0..2 => tensor.narrow(axis, self.start(size - part.size)?, self.dim(part)),
            2..6 => tensor.update(axis, self.start(size - part.size)?, &self.alongside(x, position, part)?.tensor),
            6..8 => {
                let [before, after] = [(); 2].map(|()| {
                    let width = self.choose(&[0, 1, 2, 19]);
                    let cut = self.choose(&[0, 0, 2]);
                    self.size(width) - cut
                });
                tensor.pad(axis, before, after, self.partner(x.dtype, &[], &[])?.tensor)
            }
            8 => tensor.flip(axis),
            9 => {
                let window = self.choose(&[1, 2, 3]);
                tensor.windows(axis, self.size(window), self.choose(&[1, 1, 2, 5]), self.choose(&[1, 1, 2]))
            }
            10 => {
                let axes = [&x.axes[..position], &[part], &x.axes[position + 1..]].concat();
                tensor.gather_along(axis, &self.positions(&axes, size)?)
            }
            11..13 => {
                let sent = Axis { size: part.size + self.choose(&[0, 3]), ..part };
                let values = self.alongside(x, position, sent)?;
                let combine =
                    self.choose(&[Combine::Set, Combine::Add, Combine::Add, Combine::Mul, Combine::Max, Combine::Min]);
                tensor.scatter(axis, &self.positions(&values.axes, size)?, &values.tensor, combine)
            }
            13..15 => {
                let kind =
                    self.choose(&[Reduction::Sum, Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min]);
                tensor.apply(Kind::Scan { kind, axis }, &[], &[])
            }
            15 if self.one_in(2) => tensor.bitcast(self.dtype()),
            15 => tensor.log_softmax(axis),
            16..19 => self.image(x).and_then(|image| self.convolve(&image))?,
            _ if self.one_in(2) => self.image(x).map(|image| self.fold(&image))?,
            _ => self.image(x).map(|image| self.pool(&image))?,
        })
    }
}
