//! The ops of an attention's or a chain's fusion: the dots that score a key, and what combines the scores with values.

use sateen_core::graph::Kind;
use sateen_core::keywords::Reduction;
use sateen_core::size::Size;
use sateen_dialects::fusion::{self, OnlineSoftmaxOp};
use sateen_dialects::graph::{Attention, MEAN};
use sateen_dialects::ir::{Attr, Builder, Cmp, Type, Value};
use sateen_runtime::DType;

use super::Body;
use crate::graph::fuse::space::Anchor;
use crate::graph::scalar;

/// The type in which matrix instructions may take operands of `dtype`, if that is of half precision.
pub fn precision(b: Builder, dtype: DType) -> Option<Type> {
    (dtype.bytes() == 2).then(|| b.ty(scalar::stored_type(dtype)))
}

impl Body<'_> {
    /// An element of `matmul`, which an attention or a chain has taken in.
    pub(super) fn dot(&mut self, b: Builder, matmul: Value, query: Value, key: Value) -> Value {
        let flow = self.flow;
        let [lhs, rhs] = [0, 1].map(|side| flow.widened_from(flow.producers[&matmul].operands[side]));
        let dtype = lhs.filter(|_| lhs == rhs).unwrap_or(self.dtype(matmul));
        let k = flow.k(matmul);
        let length = (*k != self.space.axes[Attention::K].size).then(|| self.index(k));
        b.create(fusion::Dot { query, key, length, ty: query.ty() }).with_precision(precision(b, dtype)).result()
    }

    /// The `graph.attend` that gives `node`, at `point`, from an element of each of its operands.
    pub(super) fn attend(&mut self, b: Builder, node: Value, point: &[Size], elements: &[Value]) -> Value {
        let Kind::Attend { or_zeros, giving, .. } = self.flow.producers[&node].kind else {
            unreachable!("it is an attention")
        };
        let softmax = self.softmax.unwrap_or_else(|| self.online_softmax(b, node, point, elements));
        self.softmax = Some(softmax);
        // A written-out softmax of only -inf gives NaN, but a sum over no keys is 0 all the same.
        let keys = if or_zeros { b.index(0) } else { self.index(self.flow.k(node)) };
        let may_be_blind = b.compare(Cmp::Eq, keys, b.index(0));
        let sum = softmax.sum();
        let weighted = softmax.weighted();
        let [zero, one] = [0, 1].map(|number| b.int(sum.ty(), number));
        let is_weightless = b.compare(Cmp::Eq, sum, zero);
        match giving {
            Some(Reduction::Max) => b.select(is_weightless, b.float(sum.ty(), f64::NEG_INFINITY), softmax.max()),
            Some(_) => sum,
            None if softmax.attr(MEAN).is_some() => {
                b.select(b.and(is_weightless, b.not(may_be_blind)), b.float(weighted.ty(), f64::NAN), weighted)
            }
            // The largest score's weight is normal, so the reciprocal is finite.
            None => b.mul(weighted, b.div(one, b.select(b.and(is_weightless, may_be_blind), one, sum))),
        }
    }

    fn online_softmax(&mut self, b: Builder, node: Value, point: &[Size], elements: &[Value]) -> OnlineSoftmaxOp {
        let producer = &self.flow.producers[&node];
        let dtype = self.dtype(producer.others()[0]);
        let positions = self.flow.query_and_key(node, point);
        let visible = self.visible_keys(node, &positions[0]).map(|count| self.index(&count));
        let keep = producer.keep().map(|_| elements[2]);
        let live = producer.live().and(elements.last().copied());
        let softmax = b.create(fusion::OnlineSoftmax { score: elements[0], value: elements[1], visible, keep, live });
        softmax.set_precision(precision(b, dtype));
        softmax.set_block_size(self.block_sizes(node, &positions).as_deref());
        // Half-precision values need no division to keep their sum in range, but `bf16` then scales the sum of the
        // weights. `tile` has the reasons.
        if dtype.bytes() > 2 || (dtype == DType::BF16 && self.gives_sum) {
            softmax.set_attr(MEAN, Attr::unit(b.at));
        }
        softmax
    }

    /// The `graph.chained_matmul` that gives `node`, at `point`, from an element of each of its operands.
    pub(super) fn chained_dot(&mut self, b: Builder, node: Value, point: &[Size], elements: &[Value]) -> Value {
        let producer = &self.flow.producers[&node];
        let positions = self.flow.query_and_key(node, point);
        let margin = self.visible_keys(node, &positions[0]).map(|count| self.index(&(count - 1 - &positions[1])));
        let live = producer.live().and(elements.last().copied());
        let is_crosswise = Anchor::of_product(&producer.kind) != self.space.anchor;
        let axis = self.space.axes.len() as i64 - if is_crosswise { 3 } else { 1 };
        let product = b.create(fusion::ChainedDot { weight: elements[0], value: elements[1], margin, live, axis });
        product.set_precision(precision(b, self.dtype(producer.others()[0])));
        product.set_block_size(self.block_sizes(node, &positions).as_deref());
        product.result()
    }

    /// How many keys a query sees, if `node` is causal.
    fn visible_keys(&self, node: Value, query: &Size) -> Option<Size> {
        let producer = &self.flow.producers[&node];
        let [.., queries, keys] = self.flow.shape(producer.input()) else { unreachable!("scores have two axes") };
        let query = if queries.is(1) { 0.into() } else { query.clone() };
        // Past these bounds an offset changes nothing, and within them the sum cannot wrap.
        let offset = producer.sizes.first()?;
        let offset = if offset.is_nonnegative() { offset.clone() } else { offset.greater(&(queries * -1)) };
        Some(query + if offset.is(0) { offset } else { offset.lesser(keys) } + 1)
    }

    /// A block's size along each axis, if `node` is block-sparse.
    fn block_sizes(&self, node: Value, positions: &[Size; 2]) -> Option<Vec<i64>> {
        let sides = self.flow.producers[&node].kind.block_size()?;
        let size = |axis| positions.iter().position(|position| position.uses_axis(axis)).map_or(1, |side| sides[side]);
        Some((0..self.space.axes.len()).map(size).collect())
    }
}
