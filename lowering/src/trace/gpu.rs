//! On a GPU one lane of the wave takes a record's place with an atomic, and fills it.
//!
//! The atomic is a trip to memory. A range is kept clear of it: a start reads the clock after it, a stop before.

use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Scalar, Value};
use sateen_passes::target::Target;
use sateen_runtime::trace::abi::{RECORD_BYTES, UNIT_SHIFT};

use super::vendors::Instruments;
use super::{Event, add_parameters};
use crate::abi::{llvm_type, offset};
use crate::gpu::{advance, from_elements, int32};

/// What all events of a wave share, computed once.
struct Wave {
    buffer: Value,
    limit: Value,
    /// The cursor's offset in the buffer, and what a record adds to it.
    origin: Value,
    step: Value,
    /// The first words of each record.
    header: [Value; 3],
    /// Whether this is the first lane of a wave that the capture wants.
    is_first: Value,
    /// What [`Instruments::is_elected`] takes.
    candidate: [Value; 2],
}

pub fn lower<V: Instruments>(function: Op, target: &Target, events: &[Event]) {
    let b = Builder::at_start(function.body());
    let (pointer, long) = (llvm_type(b, "!llvm.ptr<1>"), b.ty(Scalar::I64));
    let [buffer, words @ ..] = add_parameters(function, [pointer, long, long, long, long]);
    let [limit, launch, first, count] = words.map(|word| b.resize(word, Scalar::I32));
    let id = |name| {
        let x = Attr::parse(b.at, "#gpu<dim x>").expect("it is an attribute");
        b.resize(b.value(name, &[], b.ty(Scalar::Index), &[("dimension", x)]), Scalar::I32)
    };
    let (thread, block, lanes) = (id("gpu.thread_id"), id("gpu.block_id"), int32(b, target.lanes));
    let is_wanted = b.compare_unsigned(Cmp::Lt, b.sub(block, first), count);
    let place = b.or(b.div(thread, lanes), b.mul(V::unit(b), int32(b, 1 << UNIT_SHIFT)));
    let wave = Wave {
        buffer,
        limit,
        origin: V::keep(b, int32(b, 0)),
        step: V::keep(b, b.int(long, RECORD_BYTES as i64)),
        header: [launch, block, place].map(|word| V::keep(b, word)),
        is_first: b.and(is_wanted, b.compare(Cmp::Eq, b.rem(thread, lanes), int32(b, 0))),
        candidate: [thread, V::candidate(b, thread, is_wanted)],
    };
    events.iter().for_each(|event| wave.record::<V>(Builder::before(event.op), event));
}

impl Wave {
    fn record<V: Instruments>(&self, b: Builder, event: &Event) {
        let code = event.code.unwrap_or_else(|| event.op.operand(0));
        let mut writes = if is_converged(event.op) { self.is_first } else { V::is_elected(b, self.candidate) };
        if event.code.is_none() {
            writes = b.and(writes, b.compare(Cmp::Ne, code, int32(b, 0)));
        }
        b.when(writes, |b| {
            if event.op.is("trace.start") || event.op.attr("late").is_some() {
                let fill = |b, slot| self.fill::<V>(b, slot, code, V::clock(b), event.value(b));
                V::once_reserved(b, self.reserve::<V>(b), self.limit, fill);
            } else {
                let time = V::clock(b);
                let slot = b.apply("arith.minui", &[self.reserve::<V>(b), self.limit]);
                self.fill::<V>(b, slot, code, time, event.value(b));
            }
        });
    }

    fn at(&self, b: Builder, bytes: Value) -> Value {
        advance(b, self.buffer, b.cast("arith.extui", bytes, Scalar::I64))
    }

    /// Moves the cursor on, and gives the low half of where it was.
    fn reserve<V: Instruments>(&self, b: Builder) -> Value {
        const ADD: i64 = 1;
        const MONOTONIC: i64 = 2;
        let attrs = [
            ("bin_op", Attr::i64(b.at, ADD)),
            ("ordering", Attr::i64(b.at, MONOTONIC)),
            ("syncscope", Attr::string(b.at, V::DEVICE_SCOPE)),
        ];
        b.resize(b.value("llvm.atomicrmw", &[self.at(b, self.origin), self.step], self.step.ty(), &attrs), Scalar::I32)
    }

    fn fill<V: Instruments>(&self, b: Builder, slot: Value, code: Value, time: Value, value: Option<Value>) {
        let start = self.at(b, slot);
        let store = |within: i32, parts: &[Value]| {
            let ty = if parts.len() > 1 { parts[0].ty().vector(parts.len() as i64) } else { parts[0].ty() };
            let operands = [from_elements(b, parts, ty), offset(b, start, RECORD_BYTES as i32 + within)];
            b.op("llvm.store", &operands, &[], &[("alignment", Attr::i64(b.at, 16))]);
        };
        store(0, &[&self.header[..], &[code]].concat());
        store(16, &[time].into_iter().chain(value).map(|long| V::keep(b, long)).collect::<Vec<_>>());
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
