//! On a GPU one lane of the wave takes a record's place with an atomic, and fills it.
//!
//! The atomic is a trip to memory. A range is kept clear of it: a start reads the clock after it, a stop before.

use sateen_dialects::ir::{Builder, Cmp, Op, Scalar, Value};
use sateen_passes::gpu::{hardware_id, int32};
use sateen_passes::target::Target;
use sateen_runtime::trace::abi::UNIT_SHIFT;

use super::{Event, add_parameters};
use crate::access::GLOBAL;
use crate::ops::llvm_type;

/// A vendor's way to record, holding what all events of a wave share.
pub trait Recorder {
    /// The number of the multiprocessor or compute unit.
    fn unit(b: Builder) -> Value;
    /// Prepares at the start of the kernel.
    fn new(b: Builder, wave: Wave) -> Self;
    /// Whether this is the first active lane of a wave that the capture wants.
    fn is_elected(&self, b: Builder) -> Value;
    /// Takes a place for a record, and fills it.
    fn write(&self, b: Builder, record: Record);
}

#[derive(Clone, Copy)]
pub struct Wave {
    pub buffer: Value,
    pub limit: Value,
    /// The first words of each record.
    pub header: [Value; 3],
    pub thread: Value,
    /// Whether the capture wants this block.
    pub is_wanted: Value,
}

pub struct Record {
    /// Whether this lane writes it.
    pub writes: Value,
    pub code: Value,
    pub value: Option<Value>,
    /// Whether the clock is read only once the atomic is back.
    pub is_late: bool,
}

pub fn intrinsic(b: Builder, name: &str, operands: &[Value], result: Scalar) -> Value {
    crate::ops::intrinsic(b, name, operands, &[b.ty(result)]).result()
}

pub fn lower<R: Recorder>(function: Op, target: &Target, events: &[Event]) {
    let b = Builder::at_start(function.body());
    let (pointer, long) = (llvm_type(b, GLOBAL), b.ty(Scalar::I64));
    let [buffer, words @ ..] = add_parameters(function, [pointer, long, long, long, long]);
    let [limit, launch, first, count] = words.map(|word| b.resize(word, Scalar::I32));
    let id = |name| b.resize(hardware_id(b, name, i32::MAX.into()), Scalar::I32);
    let (thread, block, lanes) = (id("gpu.thread_id"), id("gpu.block_id"), int32(b, target.lanes));
    let is_wanted = b.compare_unsigned(Cmp::Lt, b.sub(block, first), count);
    let is_first = b.and(is_wanted, b.compare(Cmp::Eq, b.rem(thread, lanes), int32(b, 0)));
    let place = b.or(b.div(thread, lanes), b.mul(R::unit(b), int32(b, 1 << UNIT_SHIFT)));
    let recorder = R::new(b, Wave { buffer, limit, header: [launch, block, place], thread, is_wanted });
    for event @ &Event { op, code } in events {
        let b = Builder::before(op);
        let mut writes = if is_converged(op) { is_first } else { recorder.is_elected(b) };
        let code = code.unwrap_or_else(|| {
            writes = b.and(writes, b.compare(Cmp::Ne, op.operand(0), int32(b, 0)));
            op.operand(0)
        });
        let is_late = op.is("trace.start") || op.attr("late").is_some();
        recorder.write(b, Record { writes, code, value: event.value(b), is_late });
    }
}

/// Whether all lanes are known to reach `op` together, and so need not elect one.
fn is_converged(op: Op) -> bool {
    let mut around = op.ancestors().skip(1).take_while(|around| !around.is("func.func"));
    around.all(|around| is_uniform_flow(around, 0))
}

fn is_uniform_flow(op: Op, depth: usize) -> bool {
    let deciding = match op.name() {
        "scf.for" => 3,
        "scf.if" => 1,
        _ => return false,
    };
    op.operands()[..deciding].iter().all(|&value| is_uniform(value, depth + 1))
}

/// Whether `value` is known to be the same in all lanes.
fn is_uniform(value: Value, depth: usize) -> bool {
    const DEEPEST: usize = 12;
    let owner = value.block().parent();
    match value.op() {
        _ if depth > DEEPEST => false,
        None => owner.is("func.func") || (value.position() == 0 && is_uniform_flow(owner, depth)),
        Some(op) if op.name().starts_with("arith.") => op.operands().iter().all(|&from| is_uniform(from, depth + 1)),
        Some(op) => op.is("gpu.block_id"),
    }
}
