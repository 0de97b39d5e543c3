//! Seeded random graphs.
//!
//! A graph is a list of steps, each a seed of its own that adds one op on earlier values or new arguments. Any
//! sublist is a graph too, so a failure shrinks by dropping steps.

mod indexing;

use fastrand::Rng;
use sateen_dialects::graph::Kind;
use sateen_dialects::keywords::{Binary, Predicate, Reduction, Unary};

use super::sample::{Axis, Data, Placement, Sample};
use super::{Check, Failure, Tally};
use crate::reference::Element;
use crate::{Attention, Axes, Compiler, DType, Device, Dim, Emit, Tensor, write_numbers};

const SMALL_SIZES: [usize; 12] = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12];
const LARGE_SIZES: [usize; 14] = [13, 16, 17, 31, 32, 33, 64, 65, 96, 128, 257, 1024, 2053, 33_001];
const MAX_RANK: usize = 5;
const ONE: Axis = Axis { size: 1, is_static: true };

#[derive(Clone)]
struct Item {
    tensor: Tensor,
    dtype: DType,
    axes: Vec<Axis>,
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.size.max(1)).product()
}

/// Whether `from` broadcasts to `to` and leaves it as it is.
fn expands(from: &[Axis], to: &[Axis]) -> bool {
    let fits = |(from, to): (&Axis, &Axis)| *from == ONE || from.size == to.size;
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(fits)
}

/// Adds one op to a sample.
struct Step<'a> {
    sample: &'a mut Sample,
    items: &'a [Item],
    /// The most elements that a tensor may have.
    limit: usize,
}

impl Step<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.sample.rng.usize(..end)
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn choose<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    fn dtype(&mut self) -> DType {
        if self.one_in(2) { DType::F32 } else { self.choose(DType::ALL) }
    }

    /// A new axis for a tensor that has `others`.
    fn axis(&mut self, others: &[Axis]) -> Axis {
        let sizes: &[usize] = if self.one_in(2) { &LARGE_SIZES } else { &SMALL_SIZES };
        let sizes: Vec<_> =
            sizes.iter().copied().filter(|size| size * count(others) <= self.limit).chain([1]).collect();
        Axis { size: if self.one_in(40) { 0 } else { self.choose(&sizes) }, is_static: self.one_in(2) }
    }

    fn axes(&mut self, rank: usize) -> Vec<Axis> {
        let mut axes = Vec::new();
        (0..rank).for_each(|_| axes.push(self.axis(&axes)));
        self.sample.rng.shuffle(&mut axes);
        axes
    }

    /// One of `rank` axes, counted from either end.
    fn position(&mut self, rank: usize) -> Option<(usize, i64)> {
        let position = (rank > 0).then(|| self.below(rank))?;
        Some((position, position as i64 - if self.one_in(3) { rank as i64 } else { 0 }))
    }

    fn permutation(&mut self, rank: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..rank).collect();
        self.sample.rng.shuffle(&mut order);
        order
    }

    fn argument(&mut self, dtype: DType, axes: &[Axis], data: Data) -> Option<Item> {
        (count(axes) <= self.limit).then_some(())?;
        let strides = self.one_in(5).then(|| {
            let (mut strides, mut stride) = (vec![ONE; axes.len()], 1);
            for axis in self.permutation(axes.len()) {
                stride += self.choose(&[0, 0, 1, 3]);
                strides[axis] = Axis { size: stride, is_static: self.one_in(3) };
                stride *= axes[axis].size.max(1);
            }
            strides
        });
        let placement = Placement { strides, offset: self.choose(&[0, 0, 0, 1, 3]), is_bound: self.one_in(6) };
        Some(Item { tensor: self.sample.input(dtype, axes, data, placement), dtype, axes: axes.into() })
    }

    /// A new argument, or a constant where the shape allows it.
    fn fresh(&mut self, dtype: DType, axes: &[Axis]) -> Option<Item> {
        let data = self.choose(&[Data::Small, Data::Small, Data::Small, Data::Dense, Data::Special(40)]);
        if count(axes) > 40 || axes.iter().any(|axis| !axis.is_static) || self.one_in(2) {
            return self.argument(dtype, axes, data);
        }
        let shape = super::sample::sizes(axes);
        let data = if axes.is_empty() && self.one_in(3) { Data::Special(1) } else { data };
        let numbers = (0..shape.iter().product()).map(|_: usize| data.draw(dtype, &mut self.sample.rng));
        let bytes = write_numbers(dtype, numbers);
        Some(Item { tensor: self.sample.graph.literal(dtype, &shape, bytes), dtype, axes: axes.into() })
    }

    /// An earlier value that passes `test`, more often a recent one.
    fn earlier(&mut self, test: impl Fn(&Item) -> bool) -> Option<Item> {
        let recent = self.choose(&[1, 1, 2, 4, usize::MAX]);
        let candidates: Vec<_> = self.items.iter().rev().filter(|item| test(item)).take(recent).cloned().collect();
        (!candidates.is_empty()).then(|| self.choose(&candidates))
    }

    /// Any value.
    fn subject(&mut self) -> Option<Item> {
        self.earlier(|_| true).filter(|_| !self.one_in(12)).or_else(|| {
            let (dtype, rank) = (self.dtype(), self.choose(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 4]));
            let axes = self.axes(rank);
            self.fresh(dtype, &axes)
        })
    }

    /// A shape that broadcasts to `axes`, and knows other sizes statically.
    fn narrowed(&mut self, axes: &[Axis]) -> Vec<Axis> {
        let skipped = if self.one_in(2) { self.below(axes.len() + 1) } else { 0 };
        let narrow = |axis: &Axis| {
            if self.one_in(5) { ONE } else { Axis { is_static: axis.is_static != self.one_in(8), ..*axis } }
        };
        axes[skipped..].iter().map(narrow).collect()
    }

    /// A value whose last sizes are those of `tail`, and whose others broadcast to `batch`.
    fn partner(&mut self, dtype: DType, batch: &[Axis], tail: &[Axis]) -> Option<Item> {
        let suits = |item: &Item| {
            let Some(rank) = item.axes.len().checked_sub(tail.len()) else { return false };
            let (own_batch, own_tail) = item.axes.split_at(rank);
            item.dtype == dtype && expands(own_batch, batch) && own_tail.iter().zip(tail).all(|(x, y)| x.size == y.size)
        };
        self.earlier(suits).filter(|_| !self.one_in(3)).or_else(|| {
            let axes = [self.narrowed(batch), tail.into()].concat();
            self.fresh(dtype, &axes)
        })
    }

    /// A value that broadcasts with `x`, either way.
    fn beside(&mut self, x: &Item, dtype: DType) -> Option<Tensor> {
        let wider = self.earlier(|item| item.dtype == dtype && item.axes != x.axes && expands(&x.axes, &item.axes));
        Some(wider.filter(|_| !self.one_in(4)).or_else(|| self.partner(dtype, &x.axes, &[]))?.tensor)
    }

    /// `axis` as a size: a number, or for a `?` an expression in the size of some value.
    fn dim(&mut self, axis: Axis) -> Dim {
        let source = self.earlier(|item| item.axes.iter().any(|own| !own.is_static)).filter(|_| !axis.is_static);
        let Some(Item { tensor, axes, .. }) = source else { return axis.size.into() };
        let position = axes.iter().position(|own| *own == axis).or(axes.iter().position(|own| !own.is_static));
        let position = position.unwrap_or(0);
        match (tensor.dim(position as i64), axes[position].size) {
            (dim, size) if size == axis.size => dim,
            (dim, size) if size > 0 && axis.size.is_multiple_of(size) => dim * (axis.size / size),
            (dim, size) if size < axis.size => dim + (axis.size - size),
            (dim, _) => dim.min(axis.size),
        }
    }

    fn dims(&mut self, axes: &[Axis]) -> Vec<Dim> {
        axes.iter().map(|&axis| self.dim(axis)).collect()
    }

    fn reshape(&mut self, x: &Item) -> Option<Tensor> {
        let (mut dims, (position, _)) = (x.tensor.shape().to_vec(), self.position(x.axes.len())?);
        let size = x.axes[position].size;
        match self.below(5) {
            0 => dims.insert(position, 1.into()),
            1 if size == 1 => drop(dims.remove(position)),
            1 | 2 if position > 0 => dims[position - 1] = dims.remove(position) * &dims[position - 1],
            3 => dims.reverse(),
            _ => {
                let divisor =
                    self.choose(&(1..=16).filter(|&divisor| size.is_multiple_of(divisor)).collect::<Vec<_>>());
                dims[position] = &dims[position] / divisor;
                dims.insert(position + self.below(2), divisor.into());
            }
        }
        Some(x.tensor.reshape(dims))
    }

    fn broadcast(&mut self, x: &Item) -> Tensor {
        let (mut dims, mut axes) = (x.tensor.shape().to_vec(), x.axes.clone());
        if !axes.contains(&ONE) || self.one_in(3) {
            dims.insert(0, 1.into());
            axes.insert(0, ONE);
        }
        for position in 0..axes.len() {
            if axes[position] == ONE {
                axes[position] = self.axis(&axes);
                dims[position] = self.dim(axes[position]);
            }
        }
        x.tensor.broadcast(dims)
    }

    fn slice(&mut self, x: &Item) -> Option<Tensor> {
        let (position, axis) = self.position(x.axes.len())?;
        let size = x.axes[position].size as i64;
        let start = self.choose(&[0, 0, 1, size / 3, -(size / 2) - 1, -size - 3]);
        let stop = self.choose(&[i64::MAX, size, size + 2, -1, size / 2 + 1, size - size / 4]);
        Some(x.tensor.slice_by(axis, start..stop, self.choose(&[1, 1, 1, 2, 3, 7])))
    }

    fn concat(&mut self, x: &Item) -> Option<Tensor> {
        let ((position, axis), mut pieces) = (self.position(x.axes.len())?, vec![x.tensor.clone()]);
        for _ in 0..self.choose(&[1, 1, 2, 3]) {
            let mut axes = x.axes.clone();
            if self.one_in(2) {
                axes[position] = ONE;
                axes[position] = self.axis(&axes);
            }
            pieces.push(self.partner(x.dtype, &[], &axes).filter(|piece| piece.axes.len() == axes.len())?.tensor);
        }
        self.sample.rng.shuffle(&mut pieces);
        Some(Tensor::concat(pieces, axis))
    }

    fn gather(&mut self, x: &Item) -> Option<Tensor> {
        let (position, axis) = self.position(x.axes.len())?;
        let size = Some(x.axes[position].size).filter(|&size| size > 0)?;
        let computed = self.earlier(|item| item.dtype == DType::I64).filter(|_| self.one_in(2));
        let (dtype, rank) =
            (self.choose(&[DType::I64, DType::I64, DType::I32, DType::I16, DType::I8, DType::U8]), self.below(3));
        let axes = computed.as_ref().map_or_else(|| self.axes(rank), |item| item.axes.clone());
        (count(&x.axes) / size * count(&axes) <= self.limit).then_some(())?;
        let positions = match computed {
            Some(item) => item.tensor % x.tensor.dim(axis),
            None => self.argument(dtype, &axes, Data::Indices(size))?.tensor,
        };
        Some(x.tensor.gather(axis, &positions))
    }

    fn reduce(&mut self, x: &Item) -> Option<Tensor> {
        let mut axes = vec![if self.one_in(2) { -1 } else { self.position(x.axes.len())?.1 }];
        if self.one_in(4) {
            let kept = self.below(x.axes.len() + 1);
            axes = self.permutation(x.axes.len()).into_iter().skip(kept).map(|axis| axis as i64).collect();
        }
        let kind =
            if self.one_in(2) { self.choose(&[Reduction::Sum, Reduction::Max]) } else { self.choose(Reduction::ALL) };
        Some(x.tensor.reduce(kind, if self.one_in(2) { Axes::kept(&axes[..]) } else { axes[..].into() }))
    }

    /// A new axis beside `axes`, for a contraction whose work must stay in bounds.
    fn across(&mut self, axes: &[Axis]) -> Option<Axis> {
        let axis = self.axis(&axes[axes.len() - 1..]);
        (count(axes) * axis.size <= 8 * self.limit).then_some(axis)
    }

    fn matmul(&mut self, x: &Item) -> Option<Tensor> {
        let [batch @ .., rows, columns] = &x.axes[..] else { return None };
        let other = self.across(&x.axes)?;
        Some(match self.below(4) {
            0 => self.partner(x.dtype, batch, &[other, *rows])?.tensor.matmul(&x.tensor),
            1 => x.tensor.matmul(&self.partner(x.dtype, batch, &[other, *columns])?.tensor.swap_axes(-1, -2)),
            _ => x.tensor.matmul(&self.partner(x.dtype, batch, &[*columns, other])?.tensor),
        })
    }

    fn attention(&mut self, x: &Item) -> Option<Tensor> {
        let [batch @ .., queries, depth] = &x.axes[..] else { return None };
        let length = if self.one_in(3) { *queries } else { self.across(&x.axes)? };
        (count(&x.axes) * length.size <= 8 * self.limit).then_some(())?;
        let width = if self.one_in(2) { *depth } else { Axis::fixed(self.choose(&SMALL_SIZES)) };
        let (keys, values) =
            (self.partner(x.dtype, batch, &[length, *depth])?, self.partner(x.dtype, batch, &[length, width])?);
        let mut options = Attention::scaled(self.choose(&[0.125, 0.3, 1.0]));
        if self.one_in(2) {
            let dtype = self.choose(&[DType::Bool, x.dtype]);
            options = options.masked(&self.partner(dtype, &[batch, &[*queries, length]].concat(), &[])?.tensor);
        }
        options = match self.below(4) {
            0 => options.causal(),
            1 => options.causal_with_offset(keys.tensor.dim(-2) - x.tensor.dim(-2)),
            _ => options,
        };
        Some(x.tensor.attention(&keys.tensor, &values.tensor, options))
    }

    fn op(&mut self) -> Option<Tensor> {
        let x = self.subject()?;
        let (tensor, rank) = (&x.tensor, x.axes.len());
        Some(match self.below(52) {
            0..4 => tensor.apply(Kind::Unary(self.choose(Unary::ALL)), &[], &[]),
            4..14 => {
                let op = if self.one_in(2) {
                    self.choose(&[Binary::Add, Binary::Sub, Binary::Mul])
                } else {
                    self.choose(Binary::ALL)
                };
                let mut operands = [tensor.clone(), self.beside(&x, x.dtype)?];
                self.sample.rng.shuffle(&mut operands);
                operands[0].apply(Kind::Binary(op), &[&operands[1]], &[])
            }
            14 => tensor.apply(Kind::Compare(self.choose(Predicate::ALL)), &[&self.beside(&x, x.dtype)?], &[]),
            15 => self
                .partner(DType::Bool, &x.axes, &[])?
                .tensor
                .select(tensor, self.partner(x.dtype, &x.axes, &[])?.tensor),
            16..18 => tensor.convert(self.dtype()),
            18..24 => self.reduce(&x)?,
            24..27 => self.reshape(&x)?,
            27..29 => tensor.transpose(self.permutation(rank).iter().map(|&axis| axis as i64).collect::<Vec<_>>()),
            29..31 => self.slice(&x)?,
            31 => self.broadcast(&x),
            32 => self.concat(&x)?,
            33 => self.gather(&x)?,
            34..36 => self.matmul(&x)?,
            36 => tensor.softmax(self.position(rank)?.1),
            37 => {
                let last = &x.axes[rank.checked_sub(1)?..];
                tensor.layer_norm(
                    &self.partner(x.dtype, last, &[])?.tensor,
                    &self.partner(x.dtype, last, &[])?.tensor,
                    1e-5,
                )
            }
            38 => self.attention(&x)?,
            40..52 => self.indexing(&x)?,
            _ if self.one_in(3) => tensor + tensor.dim(self.position(rank)?.1),
            _ => {
                let (dims, (_, axis)) = (self.dims(&x.axes), self.position(rank)?);
                tensor + self.sample.graph.iota(x.dtype, dims, axis)
            }
        })
    }

    /// An op whose result is of a fair size, and of which the reference knows enough.
    fn take(&mut self) -> Option<Item> {
        let tensor = self.op()?;
        let axes = self.sample.axes(&tensor).filter(|axes| axes.len() <= MAX_RANK && count(axes) <= self.limit)?;
        let value = self.sample.value(&tensor)?;
        let is_vague = |element: &&Element| matches!(element, Element::Unknown) || element.is_nan();
        let vague = value.elements.iter().filter(is_vague).count();
        (2 * vague <= value.elements.len()).then_some(Item { tensor, dtype: value.dtype, axes })
    }
}

/// The graph of these steps, and its results: the values that nothing uses, and a few others.
fn build(seed: u64, steps: &[u64]) -> (Sample, Vec<Tensor>) {
    let (mut sample, mut items, mut returned) = (Sample::new(seed), Vec::new(), Vec::new());
    let limit = if seed % 16 == 15 { 70_000 } else { 2500 };
    for &step in steps {
        sample.rng.seed(step);
        let item = (0..20).find_map(|_| sample.attempt(|sample| Step { sample, items: &items, limit }.take()));
        returned.extend(item.iter().map(|_| step.is_multiple_of(8)));
        items.extend(item);
    }
    let is_result = |(item, returned): &(Item, bool)| {
        *returned || item.tensor.node().is_some_and(|node| !sample.graph.lock().uses(node))
    };
    let results: Vec<_> = items.into_iter().zip(returned).filter(is_result).map(|(item, _)| item.tensor).collect();
    if seed.is_multiple_of(2) {
        sample.donate(&results);
    }
    (sample, results)
}

fn run(seed: u64, compiler: &Compiler, device: &Device) -> Result<Tally, Failure> {
    let fuses = seed % 7 != 6;
    let (mut rng, compiler) = (Rng::with_seed(seed), compiler.clone().with_fusion(fuses));
    let mut steps: Vec<_> = (0..rng.usize(2..14)).map(|_| rng.u64(..)).collect();
    let check = |steps: &[u64]| {
        let (mut sample, results) = build(seed, steps);
        sample.check(&results, &compiler, device)
    };
    let mut failure = match check(&steps) {
        Ok(tally) => return Ok(tally),
        Err(failure) => failure,
    };
    for position in (0..steps.len()).rev() {
        let fewer = [&steps[..position], &steps[position + 1..]].concat();
        if let Some(Err(smaller)) = (!fewer.is_empty()).then(|| check(&fewer)) {
            (steps, failure) = (fewer, smaller);
        }
    }
    let (sample, results) = build(seed, &steps);
    let text = compiler.emit(&sample.program(&results)?, device.target(), Emit::Source)?;
    let fusion = if fuses { "" } else { ", without fusion" };
    Err(format!("{failure}\nwith {}{fusion}:\n{text}", sample.describe()).into())
}

pub fn check(seed: u64) -> Check {
    Check::new(format!("random/{seed}"), move |compiler, device| run(seed, compiler, device))
}
