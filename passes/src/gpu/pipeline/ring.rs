//! Software pipelining of a loop that holds dots.
//!
//! A factor that is a bare load is *copied*, if the target can: each of its buffer's slots is filled several iterations
//! before it is read. Any other is *put*: its reads are made one iteration ahead and carried in registers, and the rest
//! of its code stays where it is. With `n` stages an iteration `i` goes like this:
//!
//! ```text
//! put what was read for i
//! wait for the copies for i
//! barrier                           all threads have finished i - 1, so its slot is free
//! read for i + 1
//! multiply
//! copy for i + n - 1                among the last products, which then need not wait for it to be issued
//! ```
//!
//! With only two stages the copies come before the products, which are all that can hide them.

use std::collections::HashMap;

use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Scalar, Value};
use sateen_dialects::tile::{Window, is_tile};

use super::ahead::{Iteration, Loop};
use super::unroll::counters;
use super::{Dot, Pipeline, put, release, slot};
use crate::gpu::build::{barrier, int32};
use crate::gpu::distribute::can_copy;
use crate::gpu::layout::Layout;
use crate::query;

/// The stages of a kernel whose schedule does not say, if they leave room for a second block.
const STAGES: i64 = 3;
/// Reads are made ahead only while they take no more than this part of a lane's registers.
const CARRIED_SHARE: i64 = 4;
/// A loop that only copies and multiplies is unrolled if that makes no more matrix instructions than this.
const UNROLLED: usize = 128;

/// A factor that goes to shared memory in each iteration.
struct Flow<'a> {
    dot: &'a Dot,
    side: usize,
    /// If it is copied: its load, and the positions that span one copy.
    copied: Option<(Op, Vec<i64>)>,
    /// If it is put: the reads that are made ahead.
    reads: Vec<Op>,
}

pub struct Ring<'a> {
    pass: &'a Pipeline,
    around: Loop,
    dots: &'a [Dot],
    flows: Vec<Flow<'a>>,
    stages: i64,
}

/// The load that is all of a factor, and what one copy could move of it.
fn copyable(pass: &Pipeline, around: Loop, factor: Value, layout: &Layout) -> Option<(Op, Vec<i64>)> {
    let load = factor.defined_by("tile.load").filter(|&load| factor.has_one_use() && around.can_hasten(load))?;
    let run = |axis| layout.run(axis, pass.facts.width(load, axis, pass.target.vector_bytes));
    let run = std::cmp::max_by_key(run(0), run(1), Vec::len);
    let bytes = factor.scalar().bytes() << run.len();
    can_copy(pass.target, &pass.facts, &Window::of(load), layout, bytes).then_some((load, run))
}

impl<'a> Ring<'a> {
    /// The pipeline for the dots of one block, if that is a loop with something to fetch ahead.
    pub fn of(pass: &'a Pipeline, dots: &'a [Dot], stages: Option<i64>) -> Option<Self> {
        let (target, body) = (pass.target, dots[0].op.block());
        let around = Loop::around(body)?;
        if around.op.descendants().iter().filter(|op| op.is("tile.dot")).count() != dots.len() {
            return None;
        }
        let (mut flows, mut taken, mut bytes) = (vec![], vec![], 0);
        let mut room = 4 * pass.threads.count() * (target.registers + 1) / CARRIED_SHARE;
        for (dot, side) in dots.iter().flat_map(|dot| dot.pending().map(move |side| (dot, side))) {
            let size = |tile: Value| query::bytes(tile.ty());
            let factor = dot.op.operand(side);
            let copied = copyable(pass, around, factor, &dot.layouts[side]);
            let mut reads = if copied.is_some() { vec![] } else { around.reads_of(factor) };
            reads.retain(|&read| {
                let fits = !taken.contains(&read) && size(read.result()) <= room;
                room -= if fits { size(read.result()) } else { 0 };
                fits
            });
            taken.extend(&reads);
            bytes += size(factor);
            flows.push(Flow { dot, side, copied, reads });
        }
        let copies = flows.iter().any(|flow| flow.copied.is_some());
        let fitting = if copies { target.shared_bytes / 2 / bytes.max(1) } else { 2 };
        let stages = stages.unwrap_or(fitting.min(STAGES));
        (stages > 1 && (copies || !taken.is_empty())).then_some(Self { pass, around, dots, flows, stages })
    }

    fn copies(&self) -> bool {
        self.flows.iter().any(|flow| flow.copied.is_some())
    }

    /// Whether a barrier comes just before a dot.
    fn has_barrier(&self, dot: &Dot) -> bool {
        let puts = self.flows.iter().any(|flow| flow.dot.op == dot.op && flow.copied.is_none());
        puts || self.copies() && dot.op == self.dots[0].op
    }

    /// Starts one iteration's copies, as one group.
    fn copy(&self, b: Builder, mut iteration: Iteration, buffers: &[Value], to: Value) {
        for (flow, &buffer) in self.flows.iter().zip(buffers) {
            let Some((load, _)) = flow.copied else { continue };
            let mut operands = iteration.operands(b, load);
            operands.insert(6, slot(b, buffer, to));
            b.located(load.location()).op("tile.copy", &operands, &[], &[("like", Attr::of_type(load.result().ty()))]);
        }
        b.op("tile.commit", &[], &[], &[]);
    }

    fn is_short(&self) -> bool {
        let ([dot], Some(counters)) = (self.dots, counters(self.around.op)) else { return false };
        let tiles = self.around.op.descendants().into_iter().flat_map(Op::results).filter(|&value| is_tile(value));
        let is_plain = tiles.count() == 3 && self.flows.iter().filter(|flow| flow.copied.is_some()).count() == 2;
        dot.multiplier.instruction.filter(|_| is_plain).is_some_and(|row| {
            let [lhs, rhs] = dot.layouts.each_ref().map(|layout| layout.shape);
            let each = lhs[0] * rhs[1] * lhs[1] / row.shape().iter().product::<i64>() / self.pass.threads.subgroups;
            counters.len() * each.max(1) as usize <= UNROLLED
        })
    }

    /// Rewrites the loop, and gives the loops that are then worth unrolling.
    pub fn build(&self) -> Vec<Op> {
        let (is_short, mut loops) = (self.is_short(), vec![]);
        let (around, b) = (self.around, Builder::before(self.around.op));
        let slots = if self.copies() { self.stages } else { (self.stages - 1).min(2) };
        // With two barriers in an iteration, one always lies between a slot's last read and its next write.
        let barriers = self.dots.iter().filter(|dot| self.has_barrier(dot)).count();
        let turns = |flow: &Flow| slots > 1 && (flow.copied.is_some() || barriers < 2);
        let buffer = |flow: &Flow| {
            let copied = flow.copied.as_ref().map(|(_, run)| &run[..]);
            self.pass.buffer(b, flow.dot, flow.side, if turns(flow) { slots } else { 1 }, copied)
        };
        let buffers: Vec<_> = self.flows.iter().map(buffer).collect();
        if self.copies() {
            let range = [0, slots - 1, 1].map(|bound| int32(b, bound));
            b.for_each(range, |b, count| {
                loops.push(b.block().parent());
                self.copy(b, around.after_start(b, count), &buffers, count);
            });
        }
        let reads: Vec<_> = self.flows.iter().flat_map(|flow| flow.reads.clone()).collect();
        let mut first = around.after_start(b, int32(b, 0));
        let mut initial: Vec<_> = reads.iter().map(|&read| first.read(b, read)).collect();
        // The slot that this iteration reads, and the one that the last did.
        let numbers = usize::from(self.flows.iter().any(turns)) + usize::from(self.copies());
        initial.extend([0, slots - 1][..numbers].iter().map(|&slot| int32(b, slot)));

        let body = around.op.body();
        let carried: Vec<_> = initial.iter().map(|value| body.add_argument(value.ty())).collect();
        let (mut next, numbers) = (HashMap::new(), &carried[reads.len()..]);
        for dot in self.dots {
            let b = Builder::before(dot.op);
            let own = || self.flows.iter().zip(&buffers).filter(|(flow, _)| flow.dot.op == dot.op);
            let place = |(flow, &buffer): (&Flow, &Value)| {
                (flow.side, slot(b, buffer, if turns(flow) { numbers[0] } else { int32(b, 0) }))
            };
            let places: HashMap<_, _> = own().map(place).collect();
            if barriers < 2 && own().any(|(flow, _)| !turns(flow)) {
                barrier(b);
            }
            for (flow, _) in own().filter(|(flow, _)| flow.copied.is_none()) {
                put(b, dot.op.operand(flow.side), places[&flow.side]);
            }
            let starts_copies = self.copies() && dot.op == self.dots[0].op;
            if starts_copies {
                wait(b, slots - 2);
            }
            if self.has_barrier(dot) {
                barrier(b);
            }
            let copy_if = |now: bool| {
                if starts_copies && now {
                    self.copy(b, around.after_this(b, slots - 1), &buffers, numbers[1]);
                }
            };
            copy_if(slots == 2);
            let mut following = around.after_this(b, 1);
            next.extend(own().flat_map(|(flow, _)| &flow.reads).map(|&read| (read, following.read(b, read))));
            dot.replace(|side| places[&side]);
            copy_if(slots > 2);
        }
        reads.iter().zip(&carried).for_each(|(read, &carried)| read.result().replace_with(carried));

        let end = Builder::before(body.terminator());
        let mut yielded = body.terminator().operands();
        yielded.extend(reads.iter().map(|read| next[read]));
        if let Some(&this) = numbers.first() {
            let further = end.add(this, int32(end, 1));
            let wrapped = end.select(end.compare(Cmp::Eq, further, int32(end, slots)), int32(end, 0), further);
            yielded.extend(&[wrapped, this][..numbers.len()]);
        }
        body.terminator().set_operands(&yielded);
        let after = Builder::before(around.op.next().expect("a block ends with a terminator"));
        if self.copies() {
            wait(after, 0);
        }
        buffers.into_iter().for_each(|buffer| _ = release(after, buffer));
        loops.push(carry_more(around.op, &initial));
        if is_short { loops } else { vec![] }
    }
}

fn wait(b: Builder, pending: i64) {
    b.op("tile.wait", &[], &[], &[("pending", Attr::i64(b.at, pending))]);
}

/// Replaces a loop whose body has gained arguments with one that gives them their `initial` values. It counts in 32
/// bits if it can.
pub fn carry_more(old: Op, initial: &[Value]) -> Op {
    let (b, mut operands) = (Builder::before(old), [&old.operands()[..], initial].concat());
    let small = |bound: &Value| bound.as_int().filter(|bound| (0..1 << 30).contains(bound));
    if let Some(bounds) = operands[..3].iter().map(small).collect::<Option<Vec<_>>>() {
        operands.splice(..3, bounds.into_iter().map(|bound| int32(b, bound)));
    }
    let types: Vec<_> = operands[3..].iter().map(|value| value.ty()).collect();
    let new = b.nest("scf.for", &operands, &types, &[], 1);
    let (counter, arguments) = (new.body().add_argument(operands[0].ty()), old.body().arguments());
    let widen = if arguments[0].scalar() == Scalar::Index { "arith.index_castui" } else { "arith.extui" };
    arguments[0].replace_with(Builder::at_end(new.body()).cast(widen, counter, arguments[0].scalar()));
    arguments[1..].iter().for_each(|argument| argument.replace_with(new.body().add_argument(argument.ty())));
    old.body().ops().into_iter().for_each(|op| Builder::at_end(new.body()).adopt(op));
    old.replace_with(&new.results());
    new
}
