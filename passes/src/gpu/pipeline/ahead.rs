//! Making a loop's reads for an iteration that has not come yet.

use std::collections::{HashMap, HashSet};

use sateen_dialects::ir::{Block, Builder, Cmp, Op, Scalar, Value};
use sateen_dialects::tile;

use crate::gpu::{is_arithmetic, is_read};

/// No distance in steps up to this one can overflow.
const MAX_STEP: i64 = 1 << 32;

/// An `scf.for` with a constant step.
#[derive(Clone, Copy)]
pub struct Loop {
    pub op: Op,
    step: i64,
}

impl Loop {
    pub fn around(body: Block) -> Option<Self> {
        let op = Some(body.parent()).filter(|op| op.is("scf.for"))?;
        let step = op.operand(2).as_int().filter(|step| (1..=MAX_STEP).contains(step))?;
        (op.operand(2).scalar().bits() == 64).then_some(Self { op, step })
    }

    fn counter(self) -> Value {
        self.op.body().arguments()[0]
    }

    /// The ops of the body that `values` are computed by, in order, going back through those that `passes`.
    fn slice(self, mut values: Vec<Value>, passes: impl Fn(Op) -> bool) -> Vec<Op> {
        let mut found = HashSet::new();
        while let Some(value) = values.pop() {
            let op = value.op().filter(|op| op.block() == self.op.body() && found.insert(*op));
            values.extend(op.filter(|&op| passes(op)).into_iter().flat_map(Op::operands));
        }
        self.op.body().ops().into_iter().filter(|op| found.contains(op)).collect()
    }

    /// Whether `read` is in the body, and could be made sooner: its place follows from the counter, and the loop does
    /// not write its memory.
    pub fn can_hasten(self, read: Op) -> bool {
        if !is_read(read) || read.block() != self.op.body() {
            return false;
        }
        let (slice, carried) = (self.slice(read.operands(), is_arithmetic), self.op.body().arguments().split_off(1));
        let mut users = read.operand(0).users().filter(|user| user.ancestors().any(|op| op == self.op));
        users.all(|user| is_read(user) || user.is("memref.load"))
            && slice.iter().all(|&op| is_arithmetic(op))
            && slice.iter().chain([&read]).flat_map(|op| op.operands()).all(|operand| !carried.contains(&operand))
    }

    /// The reads that `value` is computed from, elementwise, and that could be made sooner.
    pub fn reads_of(self, value: Value) -> Vec<Op> {
        let passes = |op: Op| is_arithmetic(op) || op.is("tile.convert") || op.is("tile.transpose");
        self.slice(vec![value], passes).into_iter().filter(|&op| self.can_hasten(op)).collect()
    }

    /// The iteration that is `count`, an `i32`, after the first.
    pub fn after_start(self, b: Builder, count: Value) -> Iteration {
        let (start, end, step) = (self.op.operand(0), self.op.operand(1), self.op.operand(2));
        let count = count.as_int().map_or_else(|| b.resize(count, step.scalar()), |count| b.int(step.ty(), count));
        self.iteration(b, start, b.max(start, end), b.mul(count, step))
    }

    /// In the body: the iteration that is `count` after this one.
    pub fn after_this(self, b: Builder, count: i64) -> Iteration {
        self.iteration(b, self.counter(), self.op.operand(1), b.int(self.counter().ty(), count * self.step))
    }

    fn iteration(self, b: Builder, from: Value, end: Value, distance: Value) -> Iteration {
        let last = end.as_int().zip(distance.as_int()).and_then(|(end, distance)| end.checked_sub(distance));
        let exists = match last {
            Some(last) if from.as_int().is_some_and(|from| from < last) => None,
            Some(last) => Some(b.compare(Cmp::Lt, from, b.int(from.ty(), last))),
            None => Some(b.compare_unsigned(Cmp::Lt, distance, b.sub(end, from))),
        };
        Iteration { of: self, exists, values: HashMap::from([(self.counter(), b.add(from, distance))]) }
    }
}

/// An iteration of a loop, which may lie past its end.
pub struct Iteration {
    of: Loop,
    exists: Option<Value>,
    /// What the body's values are there.
    values: HashMap<Value, Value>,
}

impl Iteration {
    /// The operands of `read` in this iteration. Past the loop's end its mask lets nothing through.
    pub fn operands(&mut self, b: Builder, read: Op) -> Vec<Value> {
        for op in self.of.slice(read.operands(), is_arithmetic) {
            if !self.values.contains_key(&op.result()) {
                b.copy(op, &mut self.values);
            }
        }
        let mut operands: Vec<_> = read.operands().iter().map(|x| *self.values.get(x).unwrap_or(x)).collect();
        if let Some(exists) = self.exists {
            let exists = b.spread(exists, read.result().ty().with(Scalar::I1));
            let mask = tile::mask(read).and_then(|_| operands.pop());
            operands.push(mask.map_or(exists, |mask| b.and(mask, exists)));
        }
        operands
    }

    /// What `read` gives in this iteration.
    pub fn read(&mut self, b: Builder, read: Op) -> Value {
        b.remake(read, &self.operands(b, read), &[read.result().ty()]).result()
    }
}
