//! The host's side of a kernel: its grid, its schedule and its launch.

use std::collections::HashMap;

use sateen_dialects::ir::{self, Attr, Builder, Value};
use sateen_dialects::keywords::{Binary, Predicate};
use sateen_dialects::tile::{MULTIPLE_OF, SCHEDULE};
use sateen_passes::CLEANUP;
use sateen_passes::gpu::{SHARED_BYTES, THREADS};
use sateen_passes::schedule::Schedule;

use super::body::Body;
use super::retype;
use crate::kernel::recording::{ALIGNMENT, Id, MAX_DIM, Op, Recording, Region, Step};

/// A lane's share of the largest tile, and of a dot's result, where the kernel does not say.
const VECTOR_SHARE: i64 = 16;
const MATRIX_SHARE: i64 = 32;
/// The most subgroups in a block, which still leaves each lane all of its registers.
const MAX_SUBGROUPS: i64 = 8;
/// What a function such as `exp` counts for in a launch's work.
const MATH_WORK: i64 = 10;
/// A grid point with more work is worth a thread of its own in any case.
const MAX_WORK: i64 = 1 << 22;

/// What the host has of a kernel's arguments.
pub struct Arguments {
    pub memories: Vec<Value>,
    pub dims: Vec<Vec<Value>>,
    pub scalars: Vec<Value>,
}

/// Writes the launch at `b`, and at `outer` the kernel's module, which it gives without a name.
pub fn launch(recording: &Recording, b: Builder, outer: Builder, arguments: &Arguments) -> ir::Result<ir::Op> {
    let check = |low: Value, high: Value, message: String| {
        let message = ("message", Attr::string(b.at, &message));
        b.op("plan.check", &[low, high], &[], &[Predicate::Le.attr(b.at), message]);
    };
    for (dims, name) in arguments.dims.iter().zip(&recording.names) {
        for &dim in dims {
            check(dim, b.index(MAX_DIM), format!("{name} has an axis of size {{0}}, and a kernel's limit is {{1}}"));
        }
    }
    let steps = recording.body.steps.iter().filter_map(|step| Some((*step.results.first()?, step))).collect();
    let mut sizes = Sizes { b, arguments, steps, known: HashMap::new() };
    let grid: Vec<_> = recording.grid.iter().map(|&size| sizes.get(size)).collect();
    grid.iter().for_each(|&size| check(b.index(0), size, "a grid cannot have size {1}".into()));
    let points = grid.iter().fold(b.index(1), |points, &size| b.mul(points, size));

    let kernel = outer.nest("builtin.module", &[], &[], &[], 1);
    let function = Builder::at_end(kernel.body()).function(&recording.symbol(), &[], &[]);
    let parameters = Body::write(recording, function, b, arguments, &grid);
    retype(function);
    let facts = |position: usize| {
        let is_aligned = recording.signature.tensors.get(position).is_some_and(|tensor| tensor.is_aligned);
        Attr::dictionary(b.at, is_aligned.then(|| (MULTIPLE_OF, Attr::i64(b.at, ALIGNMENT))).as_slice())
    };
    function.set_attr("arg_attrs", Attr::list(b.at, &(0..parameters.len()).map(facts).collect::<Vec<_>>()));
    function.set_attr(SCHEDULE, Schedule { subgroups: subgroups(recording), ..Schedule::default() }.attr(b.at));
    if let Some(block) = recording.block {
        function.set_attr(THREADS, Attr::i64(b.at, block.iter().product()));
        function.set_attr(SHARED_BYTES, Attr::i64(b.at, recording.shared_bytes));
    }
    let work = b.mul(points, b.index(work(recording, &recording.body).clamp(1, MAX_WORK)));
    let symbol = ("kernel", Attr::symbol(b.at, &recording.symbol()));
    b.op("plan.launch", &[&[points, work], &parameters[..]].concat(), &[], &[symbol]);
    kernel.run_passes(CLEANUP).map(|()| kernel)
}

/// Computes on the host the indices that the recorder found it can.
struct Sizes<'a> {
    b: Builder,
    arguments: &'a Arguments,
    steps: HashMap<Id, &'a Step>,
    known: HashMap<Id, Value>,
}

impl Sizes<'_> {
    fn get(&mut self, id: Id) -> Value {
        if let Some(&known) = self.known.get(&id) {
            return known;
        }
        let (b, step) = (self.b, self.steps[&id]);
        let operands: Vec<_> = step.operands.iter().map(|&operand| self.get(operand)).collect();
        let value = match (&step.op, &operands[..]) {
            (&Op::Int(number), _) => b.index(number),
            (&Op::Scalar(position), _) => self.arguments.scalars[position],
            (&Op::Dim { tensor, axis }, _) => self.arguments.dims[tensor][axis],
            (Op::Binary(Binary::Add), &[x, y]) => b.add(x, y),
            (Op::Binary(Binary::Sub), &[x, y]) => b.sub(x, y),
            (Op::Binary(Binary::Mul), &[x, y]) => b.mul(x, y),
            (Op::Binary(Binary::Min), &[x, y]) => b.min(x, y),
            (Op::Binary(Binary::Max), &[x, y]) => b.max(x, y),
            (Op::Binary(Binary::Div), &[x, y]) => {
                // A plan rounds down, and a kernel towards zero.
                let [left, right] = [x, y].map(|value| b.max(b.min(value, b.index(1)), b.index(-1)));
                b.mul(b.div(b.mul(x, left), b.max(b.mul(y, right), b.index(1))), b.mul(left, right))
            }
            (op, _) => unreachable!("the host does not compute {op:?}"),
        };
        self.known.insert(id, value);
        value
    }
}

/// Roughly the scalar operations of one run of `region`.
fn work(recording: &Recording, region: &Region) -> i64 {
    let of_step = |step: &Step| {
        let elements = |ids: &[Id]| ids.first().map_or(1, |&id| recording.types[id].elements());
        let inner = step.regions.iter().map(|region| work(recording, region)).fold(0, i64::saturating_add);
        match step.op {
            Op::For { trips, .. } => inner.saturating_mul(trips.max(0)),
            Op::If | Op::While => inner,
            Op::Dot => elements(&step.results) * recording.types[step.operands[0]].shape.map_or(1, |shape| shape[1]),
            Op::Unary(_) => elements(&step.results) * MATH_WORK,
            Op::Spread => 0,
            _ => elements(&step.results).max(elements(&step.operands)),
        }
    };
    region.steps.iter().map(of_step).fold(0, i64::saturating_add)
}

fn subgroups(recording: &Recording) -> i64 {
    let (steps, lanes) = (recording.body.descendants(), recording.target.lanes);
    let largest = |wanted: &dyn Fn(&Op) -> bool| {
        let results = steps.iter().filter(|step| wanted(&step.op)).flat_map(|step| &step.results);
        results.map(|&id| recording.padded(recording.types[id].shape.unwrap_or([1, 1])).iter().product::<i64>()).max()
    };
    let wanted = match largest(&|op| *op == Op::Dot) {
        _ if !recording.target.has_subgroups() => 1,
        Some(product) => product / recording.matrix_tile.unwrap_or(MATRIX_SHARE * lanes),
        None => largest(&|_| true).unwrap_or(1) / recording.vector_tile.unwrap_or(VECTOR_SHARE * lanes),
    };
    1 << wanted.clamp(1, MAX_SUBGROUPS).ilog2()
}

impl Recording {
    /// The shape in which the target holds a tile.
    pub(super) fn padded(&self, shape: [i64; 2]) -> [i64; 2] {
        shape.map(|size| if self.target.has_subgroups() { (size as u64).next_power_of_two() as i64 } else { size })
    }
}
