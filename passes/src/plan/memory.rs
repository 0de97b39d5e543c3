//! Gives every tensor its memory: a donated argument's, an allocation of its own, or a place in the arena.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use sateen_core::keywords::{Measure, Predicate};
use sateen_core::size::Size;
use sateen_dialects::graph::{BOUND, DONATE, DimOp, EmptyOp, Fault, Fusion, FusionOp, STRIDES};
use sateen_dialects::ir::{Attr, Builder, Dialect, Op, Result, Value, View};
use sateen_dialects::plan::{self, CheckOp, LaunchOp, TensorMapOp};

use super::arena::{self, memref_of};
use super::{copies, guard};

/// Writes results into the arguments that were donated to them, where no read could see the difference.
pub fn donate(function: Op, fusions: &[FusionOp]) {
    let measured = Measured::of(function);
    let times = fusions.iter().map(|op| **op).zip(0..).collect();
    for argument in function.body().arguments().into_iter().filter(|argument| argument.ty().container().is_some()) {
        let attr = |name| function.argument_attr(argument.position(), name);
        let Some(position) = attr(DONATE).and_then(Attr::as_int) else { continue };
        let result = function.body().terminator().operands()[position as usize];
        let refusal = if attr(STRIDES).is_some() || attr(BOUND).is_some() {
            "it is strided or bound"
        } else if !measured.has_sizes_of(result, argument) {
            "their types or sizes may differ"
        } else if argument.users().chain(result.users()).any(|user| user.isa::<LaunchOp>())
            && !is_moved_into(argument, result, function)
        {
            "a hand-written kernel uses it or the result"
        } else if is_read_too_late(argument, result, &times) {
            "it is still read once the result is being written"
        } else if fails_too_late(argument, result, fusions, &times) {
            "the call can still fail once the result is being written"
        } else {
            result.op().expect("it is a `graph.empty`").replace_with(&[argument]);
            continue;
        };
        argument.location().remark(&format!("argument {} keeps its memory: {refusal}", argument.position()));
    }
}

/// Whether `result` starts as a copy of `argument`, whose elements nothing uses after that.
fn is_moved_into(argument: Value, result: Value, function: Op) -> bool {
    let users = |memory: Value| -> HashSet<Op> {
        let touches = |user: &Op| !user.isa::<DimOp>() && !user.isa::<plan::MeasureOp>();
        memory.users().filter(touches).flat_map(|user| user.ancestors().take(2)).collect()
    };
    let old = users(argument);
    let new = users(result);
    let mut ops = function.body().ops().into_iter();
    let first = ops.find(|op| new.contains(op));
    first.and_then(Op::cast).and_then(copies::ends) == Some([argument, result]) && !ops.any(|op| old.contains(&op))
}

/// The arguments' axes that each size measures, itself or through a chain of checks. `fuse` may use any for another.
struct Measured {
    /// One size of each set that the checks make equal, for the others and itself.
    leaders: HashMap<Value, Value>,
    axes: HashSet<(Value, Value, i64)>,
}

impl Measured {
    fn of(function: Op) -> Self {
        let mut leaders = HashMap::new();
        let mut axes = HashSet::new();
        for dim in function.body().ops_of::<DimOp>() {
            let mut open = vec![dim.result()];
            while let Some(size) = open.pop() {
                if let Entry::Vacant(leader) = leaders.entry(size) {
                    leader.insert(dim.result());
                    let checks = size.users_of::<CheckOp>().filter(|check| check.predicate() == Predicate::Eq);
                    open.extend(checks.flat_map(|check| [check.left(), check.right()]));
                }
            }
            axes.insert((leaders[&dim.result()], dim.input(), dim.axis()));
        }
        Self { leaders, axes }
    }

    fn has_sizes_of(&self, result: Value, argument: Value) -> bool {
        let dynamic = (0..).zip(argument.ty().dims()).filter(|(_, dim)| dim.is_none()).map(|(axis, _)| axis);
        let measures =
            |(size, axis)| self.leaders.get(&size).is_some_and(|&it| self.axes.contains(&(it, argument, axis)));
        let empty = result.defining::<EmptyOp>().filter(|_| result.ty() == argument.ty());
        empty.is_some_and(|empty| empty.sizes().into_iter().zip(dynamic).all(measures))
    }
}

/// The fusion that writes `result` may read `argument` only element by element in place: at the offset of all its writes.
fn is_read_too_late(argument: Value, result: Value, times: &HashMap<Op, usize>) -> bool {
    let Some(first) = result.users().filter_map(|user| times.get(&user)).min() else { return false };
    let mut users = argument.users().flat_map(|user| user.ancestors().take(2));
    users.any(|op| match times.get(&op) {
        Some(time) if time == first => {
            let fusion = Fusion::of(op);
            let is_in_place =
                |offset: &Size| fusion.reduced.is_empty() && fusion.writes().all(|write| write.offset == *offset);
            fusion.accesses.iter().any(|access| access.memory == argument && !is_in_place(&access.offset))
        }
        time => time > Some(first),
    })
}

/// Whether a fault could leave `argument` holding what is only a step on the way to `result`. Updates and scatters of
/// the argument itself are not such steps: each is a change in place, which is made whole or not at all.
fn fails_too_late(argument: Value, result: Value, fusions: &[FusionOp], times: &HashMap<Op, usize>) -> bool {
    let writers: Vec<_> = result.users().filter_map(|user| times.get(&user).copied()).collect();
    let (Some(&first), Some(&last)) = (writers.iter().min(), writers.iter().max()) else { return false };
    let may_fail = |&fusion: &FusionOp| !Fault::all(*fusion).is_empty();
    let starts_as_argument = || copies::ends(fusions[first]).is_some_and(|[source, _]| source == argument);
    !writers.iter().all(|&writer| guard::can_test_first(fusions[writer]))
        || (first < last && !starts_as_argument() && fusions[first + 1..=last].iter().any(may_fail))
}

/// Turns the function's tensors into memrefs, and moves its launches behind all that they need.
pub fn allocate(function: Op) -> Result {
    let body = function.body();
    let terminator = function.body().terminator();
    let launches = body.ops_of::<LaunchOp>();
    let mut lives = HashMap::<Value, [usize; 2]>::new();
    for (time, launch) in launches.iter().enumerate() {
        for parameter in launch.parameters() {
            lives.entry(parameter).or_insert([time; 2])[1] = time;
        }
    }
    for argument in body.arguments().into_iter().filter(|argument| argument.ty().container().is_some()) {
        argument.set_type(memref_of(argument.ty()));
    }
    let results = HashSet::<Value>::from_iter(terminator.operands());
    let mut temporaries = vec![];
    for op in body.ops().into_iter().filter(|op| op.dialect() == Dialect::Graph) {
        let b = Builder::before(op);
        let measure = |what: Measure, argument: Value, axis: i64| {
            let axis = axis.rem_euclid(argument.ty().dims().len() as i64);
            b.create(plan::Measure { what, argument }).with_axis(axis).result()
        };
        let replacement = match op.view() {
            View::GraphDim(dim) if dim.input().op().is_none() => measure(Measure::Dim, dim.input(), dim.axis()),
            View::GraphStride(it) if it.input().op().is_none() => measure(Measure::Stride, it.input(), it.axis()),
            View::GraphConstant(constant) => {
                b.emit(plan::Constant { value: constant.value(), ty: memref_of(op.result().ty()) })
            }
            View::GraphEmpty(empty) => {
                let life = lives.get(&op.result());
                let once = life.is_some_and(|life| launches[life[0]].once());
                if let Some(&life) = life.filter(|_| !once && !results.contains(&op.result())) {
                    temporaries.push((life, empty));
                    continue;
                }
                b.create(plan::Alloc { sizes: &empty.sizes(), ty: memref_of(op.result().ty()) })
                    .with_once(once)
                    .result()
            }
            _ => return Err(op.error(format!("this {} must go through `fuse` before `plan`", op.name()))),
        };
        op.replace_with(&[replacement]);
    }
    let b = Builder::before(terminator);
    arena::fill(b, temporaries);
    body.ops_of::<TensorMapOp>().into_iter().for_each(|map| b.adopt(*map));
    launches.into_iter().for_each(|launch| b.adopt(*launch));
    Ok(())
}
