//! Attention and its gradients.
//!
//! Both passes are written as ops on a whole tensor of scores. The compiler computes those inside the kernels of
//! `attend` and `chained_matmul`, so in a graph or under `jit` they take no memory.

use sateen_core::graph::{Kind, TensorType};
use sateen_core::keywords::Reduction;
use sateen_core::source::Site;

use super::{Axes, Dim, Shape, Tensor};
use crate::DType;

/// The shifts and multipliers of Wellons's `lowbias32`, a hash in which every bit of the input moves all the high bits.
const HASH: [(i32, i32); 2] = [(16, 0x7feb_352d), (15, 0x846c_a68b_u32 as i32)];

/// The options of [`Tensor::attention`], and its steps for those who change the scores between them or need gradients.
///
/// The steps store no scores in a [`Graph`](crate::Graph) or under `jit`, as long as only elementwise ops lie between.
///
/// ```
/// use sateen::{Attention, DType, Graph};
///
/// let graph = Graph::new("gradients");
/// let [q, k, v, of_result] = ["q", "k", "v", "of_result"].map(|name| graph.input(name, DType::F32, [8, 1024, 64]));
/// let attention = Attention::scaled(0.125).causal();
/// let scores = attention.scores(&q, &k);
/// let attended = attention.attend(&scores, &v);
/// let [of_scores, of_v] = attention.attend_backward(&scores, &v, &attended, &of_result, None);
/// let [of_q, of_k] = attention.scores_backward(&q, &k, &of_scores);
/// graph.finish([attended.result, of_q, of_k, of_v])?;
/// # Ok::<(), sateen::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    scale: f64,
    mask: Option<Tensor>,
    causal: bool,
    offset: Option<Dim>,
    grouped: bool,
    /// The chance that a weight is dropped, and the seed.
    dropout: Option<(f64, Tensor)>,
    /// Which blocks are live, and their size.
    blocks: Option<(Tensor, [i64; 2])>,
}

/// The result of an attention, and the statistics of each query's softmax that its gradients need.
#[derive(Clone, Debug)]
pub struct Attended {
    /// The weighted values.
    pub result: Tensor,
    /// Each query's largest score, or -inf if it sees no key. It lacks the result's last axis, and is `f32` or `f64`.
    pub max: Tensor,
    /// Each query's sum of `exp(score - max)`, likewise. It is 0 if the query sees no key.
    pub sum: Tensor,
}

impl Attention {
    /// Multiplies the scores by `scale`, and masks nothing.
    pub fn scaled(scale: f64) -> Self {
        Self { scale, mask: None, causal: false, offset: None, grouped: false, dropout: None, blocks: None }
    }

    /// Adds a float mask to the scores, or keeps those where a boolean one holds.
    pub fn masked(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Lets query `i` see the keys up to `i`.
    pub fn causal(self) -> Self {
        Self { causal: true, offset: None, ..self }
    }

    /// Lets query `i` see the keys up to `i + offset`.
    pub fn causal_with_offset(self, offset: impl Into<Dim>) -> Self {
        Self { causal: true, offset: Some(offset.into()), ..self }
    }

    /// Lets the keys and values have fewer heads, along axis -3, than the queries. Neighbouring query heads share one.
    pub fn grouped(self) -> Self {
        Self { grouped: true, ..self }
    }

    /// Drops each weight with this chance, and divides the rest by `1 - chance`. `seed` is an `i64` of rank 0, and the
    /// same seed drops the same weights on every device.
    pub fn dropout(self, chance: f64, seed: &Tensor) -> Self {
        Self { dropout: Some((chance, seed.clone())), ..self }
    }

    /// Hides and skips the blocks of `size` queries by keys for which the boolean tensor `live` is false.
    pub fn block_sparse(self, live: &Tensor, size: [i64; 2]) -> Self {
        Self { blocks: Some((live.clone(), size)), ..self }
    }

    /// `scale * queries keysᵀ` with the mask, in `f32` for operands of half precision.
    #[track_caller]
    pub fn scores(&self, queries: &Tensor, keys: &Tensor) -> Tensor {
        let keys = self.per_head(keys, queries).swap_axes(-1, -2);
        let scores = widened(queries).matmul(&widened(&keys)) * self.scale;
        match &self.mask {
            None => scores,
            Some(mask) if dtype_of(mask) == DType::Bool => mask.select(scores, f64::NEG_INFINITY),
            Some(mask) => scores + widened(mask),
        }
    }

    /// The softmax of the visible `scores`, with dropout, times `values`.
    #[track_caller]
    pub fn attend(&self, scores: &Tensor, values: &Tensor) -> Attended {
        let operands = self.operands(scores, values);
        let result = self.giving(None, scores, &operands);
        let max = self.giving(Some(Reduction::Max), scores, &operands);
        let sum = self.giving(Some(Reduction::Sum), scores, &operands);
        let rows = all_but_last(&result, 1);
        Attended { result: self.rescaled(result), max: max.reshape(rows.clone()), sum: sum.reshape(rows) }
    }

    /// The gradients of the scores and the values of [`attend`](Self::attend), from that of its result, and that of
    /// `max + log(sum)` if there is one. The first is only for [`scores_backward`](Self::scores_backward) and
    /// [`mask_backward`](Self::mask_backward), which skip its hidden elements.
    #[track_caller]
    pub fn attend_backward(
        &self,
        scores: &Tensor,
        values: &Tensor,
        attended: &Attended,
        of_result: &Tensor,
        of_log_sum: Option<&Tensor>,
    ) -> [Tensor; 2] {
        let Attended { result, max, sum } = attended;
        // A query that sees no key has weights of 0.
        let max = max.eq(f64::NEG_INFINITY).select(0.0, max);
        let share = sum.eq(0.0).select(0.0, 1.0 / sum);
        let weights = (scores - max.unsqueeze(-1)).exp() * share.unsqueeze(-1);
        let transposed = self.per_head(values, scores).swap_axes(-1, -2);
        let mut of_weights = widened(of_result).matmul(&widened(&transposed));
        let mut kept = weights.clone();
        if let Some(keep) = self.keep(scores) {
            of_weights = keep.select(self.rescaled(of_weights), 0.0);
            kept = keep.select(kept, 0.0);
        }
        // The mean of `of_weights` by the weights, which needs no pass over them.
        let mut mean = (widened(of_result) * widened(result)).sum(-1);
        if let Some(of_log_sum) = of_log_sum {
            mean = mean - of_log_sum;
        }
        let of_values = self.rescaled(self.chained_matmul(&kept, of_result, true));
        [weights * (of_weights - mean.unsqueeze(-1)), sum_to(&self.join_heads(of_values, values), values)]
    }

    /// The gradients of the queries and the keys of [`scores`](Self::scores), from that of its result.
    #[track_caller]
    pub fn scores_backward(&self, queries: &Tensor, keys: &Tensor, of_scores: &Tensor) -> [Tensor; 2] {
        // Weights that are rounded to half precision are scaled afterwards, so that fewer underflow.
        let is_half = dtype_of(queries).bytes() == 2;
        let weights = if is_half { of_scores.clone() } else { of_scores * self.scale };
        let mut of_queries = self.chained_matmul(&weights, &self.per_head(keys, queries), false);
        let mut of_keys = self.join_heads(self.chained_matmul(&weights, queries, true), keys);
        if is_half {
            of_queries = of_queries * self.scale;
            of_keys = of_keys * self.scale;
        }
        [sum_to(&of_queries, queries), sum_to(&of_keys, keys)]
    }

    /// The gradient of a float mask, from that of the scores. Using it makes the backward pass store its weights.
    #[track_caller]
    pub fn mask_backward(&self, of_scores: &Tensor) -> Option<Tensor> {
        let mask = self.mask.as_ref().filter(|mask| dtype_of(mask) != DType::Bool)?;
        let queries = positions(of_scores, of_scores.dim(-2));
        let keys = positions(of_scores, of_scores.dim(-1));
        let mut visible = of_scores.clone();
        if let Some(offset) = self.sizes().pop() {
            visible = (&keys - queries.unsqueeze(-1)).le(offset).select(visible, 0.0);
        }
        if let Some((live, [height, width])) = &self.blocks {
            visible = live.gather(-2, &(queries / *height)).gather(-1, &(keys / *width)).select(visible, 0.0);
        }
        Some(sum_to(&visible, mask))
    }

    /// The tensors that `attend` takes after the scores.
    #[track_caller]
    fn operands(&self, scores: &Tensor, values: &Tensor) -> Vec<Tensor> {
        [self.per_head(values, scores)].into_iter().chain(self.keep(scores)).chain(self.live().cloned()).collect()
    }

    #[track_caller]
    fn giving(&self, giving: Option<Reduction>, scores: &Tensor, operands: &[Tensor]) -> Tensor {
        let kind = Kind::Attend { or_zeros: true, giving, block_size: self.block_size() };
        scores.apply(kind, &Vec::from_iter(operands), &self.sizes())
    }

    #[track_caller]
    fn chained_matmul(&self, weights: &Tensor, values: &Tensor, transposed: bool) -> Tensor {
        let others: Vec<_> = [values].into_iter().chain(self.live()).collect();
        weights.apply(Kind::ChainedMatmul { transposed, block_size: self.block_size() }, &others, &self.sizes())
    }

    /// The causal offset, if there is one.
    fn sizes(&self) -> Vec<Dim> {
        Vec::from_iter(self.causal.then(|| self.offset.clone().unwrap_or_else(|| 0.into())))
    }

    fn live(&self) -> Option<&Tensor> {
        self.blocks.as_ref().map(|(live, _)| live)
    }

    fn block_size(&self) -> Option<Vec<i64>> {
        self.blocks.as_ref().map(|(_, size)| size.to_vec())
    }

    /// Which weights dropout keeps. Philox gives a word to each query and to each key of each head, and a score's own
    /// bits are a hash of the sum of its two. Philox for each score would cost more than the matmuls do.
    #[track_caller]
    fn keep(&self, scores: &Tensor) -> Option<Tensor> {
        let (chance, seed) = self.dropout.as_ref()?;
        if !(0.0..=1.0).contains(chance) {
            let complaint = format!("dropout needs a chance from 0 to 1, but got {chance}");
            return Some(Tensor::poisoned(Site::caller().error(complaint)));
        }
        let queries = all_but_last(scores, 1);
        let mut keys = all_but_last(scores, 2);
        keys.0.push(scores.dim(-1));
        let of_queries = seed.philox(positions(scores, queries.count()).reshape(queries));
        let of_keys = seed.philox(!positions(scores, keys.count()).reshape(keys));
        let mut bits = of_queries.convert(DType::I32).unsqueeze(-1) + of_keys.convert(DType::I32).unsqueeze(-2);
        for (shift, multiplier) in HASH {
            bits = (&bits ^ ((&bits >> shift) & (u32::MAX >> shift) as i32)) * multiplier;
        }
        Some(bits.ge((f64::from(i32::MIN) + chance * 2_f64.powi(32)) as i32))
    }

    /// `x` over the chance that dropout keeps a weight.
    #[track_caller]
    fn rescaled(&self, x: Tensor) -> Tensor {
        let Some((chance, _)) = self.dropout else { return x };
        (widened(&x) * if chance < 1.0 { 1.0 / (1.0 - chance) } else { 0.0 }).convert(dtype_of(&x))
    }

    /// A view of keys or values with as many heads, along axis -3, as `model` has.
    #[track_caller]
    fn per_head(&self, shared: &Tensor, model: &Tensor) -> Tensor {
        if !self.grouped {
            return shared.clone();
        }
        if let Err(error) = shared.axis(-3, "grouped attention", Site::caller()) {
            return Tensor::poisoned(error);
        }
        let heads = model.dim(-3);
        let mut groups = shared.shape();
        let mut repeated = shared.shape();
        let axis = shared.rank() as usize - 3;
        groups.0.insert(axis + 1, &heads / shared.dim(-3));
        repeated.0[axis] = heads;
        shared.unsqueeze(-3).broadcast(groups).reshape(repeated)
    }

    /// The sums of `gradient` over the heads that share one of `shared`'s.
    #[track_caller]
    fn join_heads(&self, gradient: Tensor, shared: &Tensor) -> Tensor {
        if !self.grouped {
            return gradient;
        }
        let mut groups = all_but_last(&gradient, 3);
        groups.0.extend([shared.dim(-3), gradient.dim(-3) / shared.dim(-3), gradient.dim(-2), gradient.dim(-1)]);
        gradient.reshape(groups).sum(-3)
    }
}

impl Tensor {
    /// `softmax(scale * self keysᵀ + mask) values` over the last two axes. A query that sees no key gives zeros.
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, options: Attention) -> Self {
        if options.dropout.is_some() || options.blocks.is_some() {
            let scores = options.scores(self, keys);
            return options.rescaled(options.giving(None, &scores, &options.operands(&scores, values)));
        }
        let keys = options.per_head(keys, self);
        let values = options.per_head(values, self);
        let others: Vec<_> = [&keys, &values].into_iter().chain(&options.mask).collect();
        self.apply(Kind::Attention { scale: options.scale, causal: options.causal }, &others, options.offset.as_slice())
    }
}

/// Any type serves for a poisoned tensor, whose error every op passes on.
fn dtype_of(x: &Tensor) -> DType {
    x.dtype().unwrap_or(DType::F32)
}

#[track_caller]
fn widened(x: &Tensor) -> Tensor {
    if matches!(dtype_of(x), DType::F16 | DType::BF16) { x.convert(DType::F32) } else { x.clone() }
}

#[track_caller]
fn all_but_last(x: &Tensor, count: usize) -> Shape {
    let mut shape = x.shape();
    shape.0.truncate(shape.0.len().saturating_sub(count));
    shape
}

/// The `i64`s below `count`, where `near` is.
#[track_caller]
fn positions(near: &Tensor, count: Dim) -> Tensor {
    let (dims, sizes) = Shape::from([count]).split();
    near.home().apply(Kind::Iota { ty: TensorType { dtype: DType::I64, dims }, axis: 0 }, &[], &sizes, Site::caller())
}

/// The gradient of `operand`, in its type, from that of what it was broadcast to.
#[track_caller]
fn sum_to(gradient: &Tensor, operand: &Tensor) -> Tensor {
    let is_one = |x: &Tensor, axis: i64| -axis > x.rank() || x.dim(axis).fixed() == Some(1);
    let axes: Vec<_> = (-gradient.rank()..0).filter(|&axis| is_one(operand, axis) && !is_one(gradient, axis)).collect();
    let sums = if axes.is_empty() { gradient.clone() } else { gradient.sum(Axes::kept(&axes[..])) };
    let sums = if sums.rank() == operand.rank() { sums } else { sums.reshape(operand.shape()) };
    if dtype_of(&sums) == dtype_of(operand) { sums } else { sums.convert(dtype_of(operand)) }
}
