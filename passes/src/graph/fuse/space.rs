//! Iteration spaces, and where in one a node is computed.

use sateen_core::graph::Kind;
use sateen_core::size::Size;
use sateen_dialects::graph::Attention;
use sateen_dialects::ir::Value;

use super::flow::Flow;

/// One axis of a space.
#[derive(Clone, PartialEq)]
pub struct Axis {
    pub size: Size,
    pub is_reduced: bool,
}

/// What sets a space. A group takes the space of its highest-ranking node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anchor {
    Elementwise,
    Reduction,
    Matmul,
    Attention,
    /// Chained matmuls. Where both kinds share a kernel, the rows are the keys of the transposed ones.
    Chain {
        transposed: bool,
    },
    /// A scan or a scatter, whose reduced axis is walked one point at a time.
    Ordered,
}

impl Anchor {
    /// That of a matmul, an attention or a chained matmul.
    pub fn of_product(kind: &Kind) -> Self {
        match *kind {
            Kind::Matmul => Self::Matmul,
            Kind::ChainedMatmul { transposed, .. } => Self::Chain { transposed },
            _ => Self::Attention,
        }
    }
}

/// Parallel axes by reduced axes, in the order of the tensor that they came from.
#[derive(Clone, PartialEq)]
pub struct Space {
    pub axes: Vec<Axis>,
    pub anchor: Anchor,
}

/// A node at a general point of a space.
#[derive(Clone)]
pub struct Placement {
    /// The point in the node's own terms, as [`Flow::operands`] takes it.
    pub point: Vec<Size>,
    /// The offset of the element that it gives.
    pub offset: Size,
}

/// The axes that `node` ranges over, those of size 1 included.
fn domain(flow: &Flow, node: Value) -> (Vec<Axis>, Anchor) {
    let producer = &flow.producers[&node];
    let parallel = |tensor| flow.shape(tensor).iter().map(|size| Axis { size: size.clone(), is_reduced: false });
    match &producer.kind {
        Kind::Reduce { axes, .. } => {
            let mut domain: Vec<_> = parallel(producer.input()).collect();
            for &axis in axes {
                domain[flow.axis(producer.input(), axis)].is_reduced = true;
            }
            (domain, Anchor::Reduction)
        }
        Kind::Fold { .. } => {
            let terms = flow.overlaps(node).into_iter().map(|overlap| Axis { size: overlap.terms(), is_reduced: true });
            (parallel(node).chain(terms).collect(), Anchor::Reduction)
        }
        Kind::Matmul | Kind::Attend { .. } | Kind::ChainedMatmul { .. } => {
            let k = Axis { size: flow.k(node).clone(), is_reduced: true };
            // An attention's statistics lack the width of its values, but share its space.
            let mut domain: Vec<_> = parallel(node).collect();
            domain.pop();
            domain.extend(parallel(producer.others()[0]).next_back());
            domain.push(k);
            (domain, Anchor::of_product(&producer.kind))
        }
        Kind::Scan { axis, .. } | Kind::Scatter { axis, .. } => {
            let mut domain: Vec<_> = parallel(flow.range(node)).collect();
            domain[flow.axis(node, *axis)].is_reduced = true;
            (domain, Anchor::Ordered)
        }
        _ => (parallel(flow.range(node)).collect(), Anchor::Elementwise),
    }
}

impl Space {
    /// The space that `node` would have alone. It has an axis of size 1 only if there is no other to reduce, or among
    /// the last three of a chain, which always has rows, a width and steps.
    pub fn of(flow: &Flow, node: Value) -> Self {
        let (mut axes, anchor) = domain(flow, node);
        let kept = axes.split_off(axes.len() - if matches!(anchor, Anchor::Chain { .. }) { 3 } else { 0 });
        axes.retain(|axis| !axis.size.is(1));
        axes.extend(kept);
        if anchor != Anchor::Elementwise && !axes.iter().any(|axis| axis.is_reduced) {
            axes.push(Axis { size: 1.into(), is_reduced: true });
        }
        if matches!(anchor, Anchor::Attention | Anchor::Chain { .. }) {
            axes.insert(Attention::K, Axis { size: flow.scores.k(flow, node), is_reduced: true });
        }
        Self { axes, anchor }
    }

    /// The number of points along the reduced axes, or along the others.
    pub fn count(&self, reduced: bool) -> Size {
        self.axes.iter().filter(|axis| axis.is_reduced == reduced).map(|axis| &axis.size).product()
    }

    /// Places `node` so that the space computes each of its elements once, if that can be done.
    ///
    /// An elementwise node needs an element for each row, or for each point; its shape may be any that has as many.
    pub fn place(&self, flow: &Flow, node: Value) -> Option<Placement> {
        let (domain, anchor) = domain(flow, node);
        let level = |with_reduced: bool| -> (Vec<Size>, Vec<Size>) {
            let axes = self.axes.iter().enumerate().filter(|(_, axis)| with_reduced || !axis.is_reduced);
            axes.map(|(number, axis)| (Size::axis(number, &axis.size), axis.size.clone())).unzip()
        };
        let spread = |positions: Vec<Size>| -> Vec<Size> {
            let mut positions = positions.into_iter();
            let next = |axis: &Axis| if axis.size.is(1) { None } else { positions.next() }.unwrap_or_else(|| 0.into());
            domain.iter().map(next).collect()
        };
        let at = |point: Vec<Size>| Placement { offset: flow.written(node, &point), point };
        if anchor == Anchor::Ordered {
            return (Self::of(flow, node) == *self).then(|| at(spread(level(true).0)));
        }
        if let Anchor::Chain { .. } = anchor {
            let mut own = Self::of(flow, node);
            let mut positions = level(true).0;
            let [rows, steps] = [3, 1].map(|from_end| own.axes.len() - from_end);
            if anchor < self.anchor && positions.len() == own.axes.len() {
                // It is crosswise: its rows are the steps of the others.
                own.axes.swap(rows, steps);
                own.axes[rows].is_reduced = false;
                own.axes[steps].is_reduced = true;
                own.anchor = Anchor::Chain { transposed: true };
                positions.swap(rows, steps);
            }
            (own == *self).then_some(())?;
            positions.remove(Attention::K);
            positions.retain(|position| !position.is(0));
            let point = spread(positions);
            return Some(Placement { offset: flow.written(node, &point[..point.len() - 1]), point });
        }
        if anchor != Anchor::Elementwise {
            let (row, sizes) = level(false);
            let own = || level(true).0.split_off(usize::from(anchor == Anchor::Attention));
            let placement = || {
                let point = spread(own());
                let offset = match anchor {
                    Anchor::Attention => flow.offset(&flow.broadcast(node, &point[..point.len() - 1])),
                    _ => Size::linear(&row, &sizes),
                };
                Placement { point, offset }
            };
            return (Self::of(flow, node) == *self).then(placement);
        }
        let shape = flow.shape(flow.range(node));
        let count = flow.count(flow.range(node));
        let levels = [Some(false), (self.anchor == Anchor::Reduction).then_some(true)];
        let (positions, sizes) =
            levels.into_iter().flatten().map(level).find(|level| level.1.iter().product::<Size>() == count)?;
        let point = if shape.iter().filter(|size| !size.is(1)).eq(sizes.iter().filter(|size| !size.is(1))) {
            spread(positions.into_iter().filter(|position| !position.is(0)).collect())
        } else {
            Size::linear(&positions, &sizes).coordinates(shape)
        };
        // Only an update, whose rows have gaps between them, can fail to be strided.
        Some(at(point)).filter(|placement| (0..self.axes.len()).all(|axis| placement.offset.stride(axis).is_some()))
    }
}
