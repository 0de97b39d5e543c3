//! Keeps a call that fails from changing memory in place.
//!
//! A fusion that writes a donated argument gets a `fusion.guard`, so its kernel does nothing once the call has failed.
//! Its own faults must be known by then. One that is the same at every point is tested as the kernel starts, and any
//! other moves to a kernel of its own. On a GPU the caller gets the results before it hears of a fault, so there every
//! update and scatter is guarded.

use std::collections::{HashMap, HashSet};

use sateen_core::target::Target;
use sateen_dialects::graph::{Fault, Fusion, FusionOp, NAME_HINT, OVERWRITES};
use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Opcode, Scalar, Value};
use sateen_dialects::{fusion, plan};

/// The function's fusions and the new ones that test for faults, in order, each with the condition for running it.
pub fn protect(function: Op, target: &Target) -> Vec<(FusionOp, Value)> {
    let mut fusions = vec![];
    let mut may_have_failed = false;
    for op in function.body().ops() {
        // Only hand-written kernels have a status so far.
        may_have_failed |= op.isa::<plan::StatusOp>();
        let Some(op) = op.cast::<FusionOp>() else { continue };
        let faults = Fault::all(*op);
        may_have_failed |= !faults.is_empty();
        if may_have_failed && needs_guard(op, target) && can_test_first(op) {
            let fusion = Fusion::of(op);
            let varying: Vec<_> = faults.into_iter().filter(|&fault| !is_uniform(&fusion, fault)).collect();
            fusions.extend(varying.iter().map(|&fault| test_alone(&fusion, fault)));
            varying.into_iter().for_each(|fault| fault.op.erase());
            Op::erase_unused(op.body().ops());
            Builder::at_start(op.body()).create(fusion::Guard { status: &[] });
        }
        fusions.push((op, always(Builder::before(op))));
    }
    fusions
}

fn always(b: Builder) -> Value {
    b.int(b.ty(Scalar::I1), 1)
}

fn needs_guard(fusion: FusionOp, target: &Target) -> bool {
    let writes_argument = fusion.outputs().iter().any(|output| output.op().is_none());
    let overwrites = fusion.attr(OVERWRITES).is_some() && !fusion.once();
    writes_argument || (overwrites && target.has_subgroups())
}

/// Whether a fusion's faults can be found without its reductions.
pub fn can_test_first(fusion: FusionOp) -> bool {
    let reduces = |op: &Op| {
        matches!(
            op.opcode(),
            Opcode::FusionReduce
                | Opcode::FusionScan
                | Opcode::FusionDot
                | Opcode::FusionOnlineSoftmax
                | Opcode::FusionChainedDot
        )
    };
    Fault::all(*fusion).into_iter().all(|fault| !slice(fault).iter().any(reduces))
}

/// The ops of a fusion's body that a fault needs, and then the fault.
fn slice(fault: Fault) -> Vec<Op> {
    let mut needed = HashSet::from([*fault.op]);
    let mut ops = fault.op.block().ops();
    for op in ops.iter().rev() {
        if needed.contains(op) {
            needed.extend(op.operands().into_iter().filter_map(Value::op));
        }
    }
    ops.retain(|op| needed.contains(op));
    ops
}

/// Whether the reduced axes must have a point for `fault` to be tested.
fn is_within_row(fusion: &Fusion, fault: Fault) -> bool {
    fusion.is_ordered() || fusion.varies_within_row(fault.subject())
}

/// Whether one test at each grid point does all that `fault` asks, and no more.
fn is_uniform(fusion: &Fusion, fault: Fault) -> bool {
    let has_steps = fusion.reduced.iter().all(|&axis| fusion.sizes[axis].as_int().is_some_and(|size| size > 0));
    (has_steps || !is_within_row(fusion, fault))
        && !(0..fusion.sizes.len()).any(|axis| fusion.varies(fault.subject(), axis))
}

/// A fusion that only tests `fault`, over the axes along which that varies, and the condition for running it.
fn test_alone(fusion: &Fusion, fault: Fault) -> (FusionOp, Value) {
    let b = Builder::before(fusion.op).located(fault.op.location());
    let (kept, dropped): (Vec<_>, Vec<_>) =
        (0..fusion.sizes.len()).partition(|&axis| fusion.varies(fault.subject(), axis));
    let has_points = dropped
        .into_iter()
        .filter(|axis| is_within_row(fusion, fault) || !fusion.reduced.contains(axis))
        .fold(always(b), |all, axis| b.and(all, b.compare(Cmp::Gt, fusion.extents[axis], b.index(0))));

    let extents: Vec<_> = kept.iter().map(|&axis| fusion.extents[axis]).collect();
    let test = Fusion::create(b, &extents, &[], &[]);
    test.set_attr(NAME_HINT, Attr::string(b.at, "check"));
    let axes = fusion.op.body().arguments();
    let mut map: HashMap<_, _> =
        kept.into_iter().map(|axis| (axes[axis], test.body().add_argument(axes[axis].ty()))).collect();
    let inner = Builder::at_end(test.body());
    slice(fault).into_iter().for_each(|op| _ = inner.copy(op, &mut map));
    inner.create(fusion::Yield { values: &[], offsets: &[] });
    (test, has_points)
}
