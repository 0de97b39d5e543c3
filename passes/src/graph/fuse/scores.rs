//! Finds the ops behind the scores of a `graph.attend` and the weights of a `graph.chained_matmul`, the *consumers*.
//! Their kernels compute those ops, whatever they cost, so that the scores never reach memory.
//!
//! A consumer's space gains an axis 0 for the K of the matmuls among them. Several consumers may share ops, and then
//! each computes them, unless they are siblings and share a kernel. A value that anything else needs is stored after all.

use std::collections::{HashMap, HashSet};

use sateen_core::graph::Kind;
use sateen_core::size::Size;
use sateen_dialects::graph::DimOp;
use sateen_dialects::ir::{Op, Value};

use super::tensors::Tensors;

/// The most ops between a matmul and the consumer that takes it in.
const MAX_DEPTH: usize = 48;
/// The most ops behind one value, counting each once for every way to it. That bounds every recursion over them.
const MAX_EXPANDED: usize = 512;
/// The most matmuls in a chain: for the scores, for a bias, and for the gradient of the weights.
const MAX_MATMULS: usize = 3;
/// The most consumers that share a kernel: an attention with its two statistics, or its three gradients.
pub const MAX_SIBLINGS: usize = 3;

/// What the consumers compute themselves.
#[derive(Default)]
pub struct Scores {
    /// The consumers in program order, and the matmuls of each.
    consumers: Vec<Value>,
    matmuls: HashMap<Value, Vec<Value>>,
    /// Those matmuls, and the other values that only consumers compute.
    inlined: HashSet<Value>,
}

impl Scores {
    pub fn of(tensors: &Tensors) -> Self {
        let is_consumer = |value: &Value| tensors.producers[value].kind.takes_scores();
        let consumers: Vec<_> = tensors.order.iter().copied().filter(is_consumer).collect();
        let mut barred = HashSet::new();
        // Barring a value leaves its operands with a user outside, so this goes on until no more are found.
        loop {
            let regions: Vec<_> = consumers.iter().map(|&consumer| Region::of(tensors, consumer, &barred)).collect();
            let inlined: HashSet<_> = regions.iter().flat_map(|region| region.sizes.keys().copied()).collect();
            let is_inside = |user: Op| {
                let is_known =
                    |result| inlined.contains(result) || tensors.producers.contains_key(result) && is_consumer(result);
                user.isa::<DimOp>() || matches!(&user.results()[..], [result] if is_known(result))
            };
            let mut needed: Vec<_> = inlined.iter().copied().filter(|value| !value.users().all(is_inside)).collect();
            for region in &regions {
                needed.extend(&region.clashes);
                needed.extend(region.inputs().into_iter().filter(|input| inlined.contains(input)));
            }
            if needed.is_empty() {
                let matmuls = regions.into_iter().map(|region| (region.consumer, region.matmuls)).collect();
                return Self { consumers, matmuls, inlined };
            }
            barred.extend(needed);
        }
    }

    /// Whether only the kernels of consumers compute `value`.
    pub fn has(&self, value: Value) -> bool {
        self.inlined.contains(&value)
    }

    /// The size of axis 0 in a consumer's space.
    pub fn k(&self, tensors: &Tensors, consumer: Value) -> Size {
        let sizes = self.matmuls[&consumer].iter().map(|&matmul| tensors.k(matmul).clone());
        sizes.reduce(|x, y| if x == y { x } else { x.greater(&y) }).unwrap_or_else(|| 1.into())
    }

    /// The pairs of consumers that could compute their scores together, the earlier first: an attention's result and
    /// its statistics, or chained matmuls that share a matmul and hide the same weights.
    pub fn siblings(&self, tensors: &Tensors) -> Vec<[Value; 2]> {
        let mut users = HashMap::<_, Vec<Value>>::new();
        let mut pairs = vec![];
        for &late in &self.consumers {
            let producer = &tensors.producers[&late];
            let is_attention = matches!(producer.kind, Kind::Attend { .. });
            let shared = if is_attention { &producer.operands[..1] } else { &self.matmuls[&late] };
            for &value in shared {
                let earlier = users.entry((value, is_attention)).or_default();
                if earlier.len() < MAX_SIBLINGS {
                    pairs.extend(earlier.iter().map(|&early| [early, late]).filter(|&pair| are_alike(tensors, pair)));
                    earlier.push(late);
                }
            }
        }
        pairs
    }
}

/// Whether two consumers of one kind walk the same scores.
fn are_alike(tensors: &Tensors, pair: [Value; 2]) -> bool {
    let [x, y] = pair.map(|consumer| &tensors.producers[&consumer]);
    let first_shared = if matches!(x.kind, Kind::Attend { .. }) { 0 } else { 2 };
    x.operands[first_shared..] == y.operands[first_shared..]
        && x.sizes == y.sizes
        && x.kind.block_size() == y.kind.block_size()
        && tensors.shape(x.input()) == tensors.shape(y.input())
}

/// What one consumer would compute itself.
struct Region<'a> {
    tensors: &'a Tensors,
    barred: &'a HashSet<Value>,
    consumer: Value,
    is_chain: bool,
    matmuls: Vec<Value>,
    /// Its values, and the expanded size of each.
    sizes: HashMap<Value, usize>,
    /// The values that have been searched for matmuls, each with the nearest reshape on the way to the consumer.
    searched: HashMap<Value, Option<Value>>,
    /// The values that have been found to read a tensor as large as the scores.
    read_whole: HashSet<Value>,
    /// The values that it cannot compute after all.
    clashes: Vec<Value>,
}

impl<'a> Region<'a> {
    fn of(tensors: &'a Tensors, consumer: Value, barred: &'a HashSet<Value>) -> Self {
        let producer = &tensors.producers[&consumer];
        let mut region = Self {
            tensors,
            barred,
            consumer,
            is_chain: matches!(producer.kind, Kind::ChainedMatmul { .. }),
            matmuls: vec![],
            sizes: HashMap::new(),
            searched: HashMap::new(),
            read_whole: HashSet::new(),
            clashes: vec![],
        };
        let scores = producer.input();
        region.follow_matmuls(scores, None, MAX_DEPTH);
        // A mask that the heads or the layers share is best computed once, unless most of it is skipped.
        let is_sparse = producer.kind.block_size().is_some();
        let is_own = |value: &Value| is_sparse || (region.is_chain && tensors.count(*value) == tensors.count(scores));
        let mut wanted: Vec<_> = region.open_operands().filter(is_own).collect();
        wanted.extend(producer.keep());
        wanted.into_iter().for_each(|value| _ = region.follow_positions(value, MAX_DEPTH));
        region
    }

    /// The operands of its elementwise ops and views that it does not compute.
    fn open_operands(&self) -> impl Iterator<Item = Value> {
        let pointwise = self.sizes.keys().filter(|value| !self.matmuls.contains(value));
        let operands = pointwise.flat_map(|value| self.tensors.producers[value].operands.iter().copied());
        operands.filter(|operand| !self.sizes.contains_key(operand))
    }

    /// All that its ops and the consumer take from elsewhere.
    fn inputs(&self) -> Vec<Value> {
        let producer = &self.tensors.producers[&self.consumer];
        let per_score = [producer.input()].into_iter().chain(producer.keep());
        let mut inputs: Vec<_> = per_score.filter(|value| !self.sizes.contains_key(value)).collect();
        inputs.extend(&producer.others()[..1]);
        inputs.extend(producer.live());
        inputs.extend(self.matmuls.iter().flat_map(|matmul| &self.tensors.producers[matmul].operands));
        inputs.extend(self.open_operands());
        inputs
    }

    /// Whether `value` has the last `count` axes of the scores.
    fn has_sides(&self, value: Value, count: usize) -> bool {
        let scores = self.tensors.shape(self.tensors.producers[&self.consumer].input());
        self.tensors.shape(value).ends_with(&scores[scores.len() - count..])
    }

    fn add(&mut self, value: Value) {
        let below = self.tensors.producers[&value].operands.iter().filter_map(|operand| self.sizes.get(operand));
        let size = 1 + below.sum::<usize>();
        self.clashes.extend((size > MAX_EXPANDED).then_some(value));
        self.sizes.insert(value, size.min(MAX_EXPANDED));
    }

    /// Takes in `value` if it is a matmul, or is made from one by ops that keep each key in its place.
    fn follow_matmuls(&mut self, value: Value, reshape: Option<Value>, depth: usize) -> bool {
        if let Some(&before) = self.searched.get(&value) {
            // A kernel computes one element of each matmul at a time. Only a reshape can make two users want two.
            let is_inside = self.sizes.contains_key(&value);
            self.clashes.extend((is_inside && before != reshape).then_some(value));
            return is_inside;
        }
        self.searched.insert(value, reshape);
        // An attention can do without a tile of queries, and so lets them be regrouped.
        let (sides, most_matmuls) = if self.is_chain { (2, MAX_MATMULS) } else { (1, 1) };
        let may_be_inside = depth > 0 && !self.barred.contains(&value) && self.has_sides(value, sides);
        let Some(producer) = self.tensors.producers.get(&value).filter(|_| may_be_inside) else { return false };
        let mut is_inside = false;
        if producer.kind == Kind::Matmul {
            is_inside = self.tensors.shapes.tensor(value).dtype.is_float() && self.matmuls.len() < most_matmuls;
            self.matmuls.extend(is_inside.then_some(value));
        } else if producer.kind.is_elementwise()
            || matches!(producer.kind, Kind::Reshape { .. } | Kind::Broadcast { .. })
        {
            let reshape = if matches!(producer.kind, Kind::Reshape { .. }) { Some(value) } else { reshape };
            for &operand in &producer.operands {
                is_inside |= self.follow_matmuls(operand, reshape, depth - 1);
            }
        }
        if is_inside {
            self.add(value);
        }
        is_inside
    }

    /// Takes in `value` if it is made from what varies only with the query or only with the key, as dropout's mask is.
    /// Gives whether it needs no memory for each score.
    fn follow_positions(&mut self, value: Value, depth: usize) -> bool {
        let is_matrix = matches!(self.tensors.shape(value), [.., rows, columns] if !rows.is(1) && !columns.is(1));
        if !is_matrix || self.sizes.contains_key(&value) {
            return true;
        }
        let may_be_inside = depth > 0 && !self.barred.contains(&value) && !self.read_whole.contains(&value);
        let is_inside = self.tensors.producers.get(&value).filter(|_| may_be_inside).is_some_and(|producer| {
            (producer.kind.is_elementwise() || matches!(producer.kind, Kind::Broadcast { .. } | Kind::Iota { .. }))
                && producer.operands.iter().all(|&operand| self.follow_positions(operand, depth - 1))
        });
        if is_inside {
            self.add(value);
        } else {
            self.read_whole.insert(value);
        }
        is_inside
    }
}
