//! A matmul whose factors come through tensor maps: a persistent block of consumers, and a producer that feeds them.
//!
//! The producer is one thread of a group of *helpers*, which come after the threads that hold tiles. Both sides walk the
//! same grid points and steps of the depth, round a ring of slots. Each slot has two signals:
//!
//! ```text
//! producer                          consumers
//! await empty                       await full
//! arrive at full, with the bytes    multiply
//! bulk_load both factors            arrive at empty, once for each subgroup
//! ```
//!
//! The ring goes on from one grid point to the next, so the producer fetches ahead while the consumers finish a tile.

use std::collections::HashMap;

use sateen_dialects::ir::{Attr, Builder, Cmp, Container, Op, Result, Scalar, Value};
use sateen_dialects::tile;

use super::ring::carry_more;
use super::{Pipeline, put, slot};
use crate::gpu::build::{barrier, hardware_id, int32};
use crate::gpu::layout::Layout;
use crate::gpu::matrix::{fits, instructions};
use crate::gpu::panels::Panels;
use crate::gpu::{HELPERS, axis_of, bytes, from_first_lane, is_arithmetic, sweep};
use crate::mapping::{MAPS, blocks_per_unit};

/// More slots than this hide no more latency.
const MOST_STAGES: i64 = 8;
/// The shared memory for the signals, and for what the hardware takes of each block.
const RESERVED_BYTES: i64 = 2048;
/// What the helpers keep of their registers, and the steps in which registers are handed out.
const HELPER_REGISTERS: i64 = 40;
const REGISTER_STEP: i64 = 8;
/// The registers of a processor.
const REGISTER_FILE: i64 = 1 << 16;

struct Ring {
    stages: i64,
    /// The loop over the depth, unless that is one step.
    around: Option<Op>,
    /// The fetch and the buffer of each factor.
    factors: [(Op, Value); 2],
    full: Value,
    empty: Value,
}

fn plain(b: Builder, name: &str) {
    b.op(name, &[], &[], &[]);
}

/// The operands of a bulk copy that does what a `tile.fetch` or `tile.send` does. `place` is the map and the corner.
fn copy_operands(b: Builder, place: &[Value], own: [Value; 2]) -> Vec<Value> {
    let corner = place[1..].iter().map(|&index| b.resize(index, Scalar::I32));
    [place[0]].into_iter().chain(own).chain(corner).collect()
}

/// A buffer in the panels that the tensor map of `access` was made for.
fn buffer(pass: &Pipeline, b: Builder, access: Op, tile: Value, slots: i64) -> Result<Value> {
    let [rows, columns] = tile::shape(tile);
    let panels = Panels::new([rows, columns], axis_of(access), tile.scalar().bytes(), i64::MAX);
    let swizzle = panels.ok_or_else(|| access.error("the tile is too small for a tensor map"))?.swizzle(pass.target);
    let ty = tile.ty().shaped(Container::MemRef, &[slots, rows, columns].map(Some), Some(swizzle.attr(b.at)));
    Ok(b.value("tile.buffer", &[], ty, &[]))
}

/// `value`, which must follow by arithmetic from what `known` has and from the kernel's arguments. What the kernel
/// computes once for a grid point goes to `outer`, and the rest to `b`.
fn again([outer, b]: [Builder; 2], value: Value, known: &mut HashMap<Value, Value>) -> Result<Value> {
    let is_outer = value.block().parent().is("func.func");
    match value.op() {
        _ if known.contains_key(&value) => {}
        None if is_outer => return Ok(value),
        Some(op) if is_arithmetic(op) => {
            op.operands().into_iter().try_for_each(|operand| again([outer, b], operand, known).map(drop))?;
            if is_outer { outer } else { b }.copy(op, known);
        }
        _ => return Err(value.location().error("the place of a `tile.fetch` must follow from the grid point")),
    }
    Ok(known[&value])
}

impl Ring {
    /// A side's place in the ring is a *turn*: the slot, and the parity of the phase that it waits for there.
    fn next(&self, b: Builder, turn: &[Value]) -> Vec<Value> {
        let (this, parity) = (turn[0], turn[1]);
        let further = b.add(this, int32(b, 1));
        let wraps = b.compare(Cmp::Eq, further, int32(b, self.stages));
        vec![
            b.select(wraps, int32(b, 0), further),
            b.apply("arith.xori", &[parity, b.cast("arith.extui", wraps, Scalar::I32)]),
        ]
    }

    /// The producer's work for one step.
    fn fill(&self, [outer, b]: [Builder; 2], turn: &[Value], known: &mut HashMap<Value, Value>) -> Result<Vec<Value>> {
        let (full, all) =
            (slot(b, self.full, turn[0]), self.factors.iter().map(|(op, _)| bytes(op.result().ty())).sum());
        b.op("tile.await", &[slot(b, self.empty, turn[0]), turn[1]], &[], &[]);
        b.op("tile.arrive", &[full], &[], &[("bytes", Attr::i64(b.at, all))]);
        for (fetch, buffer) in self.factors {
            let place =
                fetch.operands().into_iter().map(|x| again([outer, b], x, known)).collect::<Result<Vec<_>>>()?;
            let operands = copy_operands(b, &place, [slot(b, buffer, turn[0]), full]);
            b.located(fetch.location()).op("tile.bulk_load", &operands, &[], &[]);
        }
        Ok(self.next(b, turn))
    }

    /// The producer's work for one grid point, which `known` has.
    fn produce(&self, b: Builder, turn: &[Value], mut known: HashMap<Value, Value>) -> Result<Vec<Value>> {
        let Some(around) = self.around else { return self.fill([b; 2], turn, &mut known) };
        let mut bound = |position| again([b; 2], around.operand(position), &mut known);
        try_loop(b, [bound(0)?, bound(1)?, bound(2)?], turn, |b, step, turn| {
            known.insert(around.body().arguments()[0], step);
            self.fill([Builder::before(b.block().parent()), b], turn, &mut known)
        })
    }

    /// Makes the dot take its factors from the ring, and gives the turn after its last step.
    fn consume(&self, dot: Op, instruction: &str, first: &[Value], elected: Value) -> Vec<Value> {
        let b = Builder::before(dot);
        let carried = |&value: &Value| self.around.map_or(value, |around| around.body().add_argument(value.ty()));
        let turn: Vec<_> = first.iter().map(carried).collect();
        b.op("tile.await", &[slot(b, self.full, turn[0]), turn[1]], &[], &[]);
        let [lhs, rhs] = self.factors.map(|(_, buffer)| slot(b, buffer, turn[0]));
        let name = [("instruction", Attr::string(b.at, instruction))];
        let product = b.value("tile.multiply", &[lhs, rhs, dot.operand(2)], dot.result().ty(), &name);
        b.op("tile.arrive", &[slot(b, self.empty, turn[0]), elected], &[], &[]);
        let next = self.next(b, &turn);
        dot.replace_with(&[product]);
        self.factors.iter().for_each(|(fetch, _)| fetch.erase());
        let Some(around) = self.around else { return next };
        let (end, results) = (around.body().terminator(), around.results().len());
        end.set_operands(&[end.operands(), next].concat());
        carry_more(around, first).results().split_off(results)
    }
}

/// A loop whose body may fail to be built.
fn try_loop(
    b: Builder,
    range: [Value; 3],
    initial: &[Value],
    body: impl FnOnce(Builder, Value, &[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let mut outcome = Ok(());
    let results = b.for_loop(range, initial, |b, counter, carried| {
        body(b, counter, carried).map_err(|error| outcome = Err(error)).unwrap_or_else(|()| carried.to_vec())
    });
    outcome.map(|()| results)
}

/// Sends a tile through its own slot, once the tile before has left that.
fn send(op: Op, buffer: Value, is_sender: Value) {
    let b = Builder::before(op);
    let slot = slot(b, buffer, int32(b, 0));
    plain(b, "tile.drain");
    barrier(b);
    put(b, op.operand(0), slot);
    plain(b, "tile.publish");
    barrier(b);
    b.op("tile.bulk_store", &copy_operands(b, &op.operands()[1..], [slot, is_sender]), &[], &[]);
    b.op("tile.commit", &[], &[], &[("bulk", Attr::unit(b.at))]);
    op.erase();
}

impl Ring {
    /// Takes the ring's memory, which is what the epilogue leaves unless the schedule gives the `stages`.
    fn new(pass: &Pipeline, b: Builder, dot: Op, stages: Option<i64>) -> Result<Self> {
        let (ops, around) = (b.block().parent().descendants(), dot.parent().filter(|op| op.is("scf.for")));
        let named = |name: &'static str| ops.iter().filter(move |op| op.is(name));
        let fetched = |side| dot.operand(side).defined_by("tile.fetch").filter(|op| op.result().has_one_use());
        let is_plain = around.unwrap_or(dot).block() == b.block() && named("tile.fetch").count() == 2;
        let (Some(lhs), Some(rhs), true) = (fetched(0), fetched(1), is_plain) else {
            return Err(dot.error("with tensor maps, a dot takes two fetched factors and lies in one loop at most"));
        };
        let converted = named("tile.convert").chain(named("tile.transpose")).map(|op| bytes(op.result().ty())).max();
        let epilogue: i64 = named("tile.send").map(|op| bytes(op.operand(0).ty())).chain(converted).sum();
        let room = pass.target.shared_bytes / blocks_per_unit(pass.threads.subgroups) - epilogue - RESERVED_BYTES;
        let stages =
            stages.unwrap_or((room / (bytes(lhs.result().ty()) + bytes(rhs.result().ty()))).clamp(2, MOST_STAGES));
        let factor = |fetch: Op| buffer(pass, b, fetch, fetch.result(), stages).map(|buffer| (fetch, buffer));
        let factors = [factor(lhs)?, factor(rhs)?];
        let signals = b.ty(Scalar::I64).shaped(Container::MemRef, &[stages, 1, 1].map(Some), None);
        let [full, empty] = [(); 2].map(|()| b.value("tile.buffer", &[], signals, &[]));
        Ok(Self { stages, around, factors, full, empty })
    }

    /// Has the first thread make the signals, for all to see.
    fn arm(&self, b: Builder, thread: Value, consumers: i64) {
        b.when(b.compare(Cmp::Eq, thread, int32(b, 0)), |b| {
            for (signals, arrivals) in [(self.full, 1), (self.empty, consumers)] {
                let arrivals = [("arrivals", Attr::i64(b.at, arrivals))];
                (0..self.stages).for_each(|at| _ = b.op("tile.arm", &[slot(b, signals, int32(b, at))], &[], &arrivals));
            }
            plain(b, "tile.publish");
        });
        plain(b, "tile.meet");
    }
}

/// Rewrites a kernel that has tensor maps.
pub fn run(pass: &Pipeline, function: Op, stages: Option<i64>) -> Result {
    let (ops, threads) = (function.descendants(), pass.threads);
    let named = |name| ops.iter().copied().filter(|op| op.is(name)).collect::<Vec<_>>();
    let maps = function.attr(MAPS).and_then(Attr::as_list).map_or(0, |maps| maps.len());
    let counts = function.body().arguments().into_iter().skip(maps).take(2).filter(|it| it.ty().container().is_none());
    let (&[dot], &[points, blocks]) = (&named("tile.dot")[..], &counts.collect::<Vec<_>>()[..]) else {
        return Err(function.error("a kernel with tensor maps has one dot, and is told its grid points and blocks"));
    };
    let product = Layout::of(dot.result(), threads)?;
    let row = instructions(dot, pass.target).find(|row| row.subgroups() > 1 && fits(row, &product));
    let row = row.ok_or_else(|| dot.error(format!("{} cannot multiply these tiles in groups", pass.target.name)))?;
    let (old_points, sends, mut work) = (named("tile.point"), named("tile.send"), function.body().ops());
    let b = Builder::before(work.pop().expect("a block ends with a terminator"));
    // The helpers must leave together with the consumers.
    work.drain(..work.iter().position(|op| op.is("tile.exit")).map_or(0, |exit| exit + 1));
    let staging = sends.iter().map(|&op| buffer(pass, b, op, op.operand(0), 1)).collect::<Result<Vec<_>>>()?;
    let (ring, helpers) = (Ring::new(pass, b, dot, stages)?, row.subgroups() * threads.lanes);
    function.set_attr(HELPERS, Attr::i64(b.at, helpers));
    let thread = b.resize(hardware_id(b, "gpu.thread_id", threads.count() + helpers), Scalar::I32);
    let subgroup = from_first_lane(b, b.div(thread, int32(b, threads.lanes)), threads);
    ring.arm(b, thread, threads.subgroups);

    let walk = [b.value("tile.point", &[], points.ty(), &[]), points, blocks].map(|bound| b.resize(bound, Scalar::I32));
    let point = |b: Builder, counter| b.cast("arith.index_castui", counter, Scalar::Index);
    let is_subgroup = |b: Builder, which| b.compare(Cmp::Eq, subgroup, int32(b, which));
    let elect = |b: Builder| b.value("tile.elect", &[], b.ty(Scalar::I1), &[]);
    let mut outcome = Ok(vec![]);
    b.if_else(b.compare(Cmp::Ge, subgroup, int32(b, threads.subgroups)), &[], |b, is_helper| {
        share_registers(pass, b, helpers, is_helper);
        if is_helper {
            // A fresh signal counts as having just ended an odd phase, so the first round finds every slot empty.
            let produce = |b: Builder| {
                outcome = try_loop(b, walk, &[int32(b, 0), int32(b, 1)], |b, counter, turn| {
                    ring.produce(b, turn, old_points.iter().map(|op| (op.result(), point(b, counter))).collect())
                });
            };
            b.when(is_subgroup(b, threads.subgroups), |b| b.when(elect(b), produce));
            return vec![];
        }
        let elected = elect(b);
        let is_sender = b.and(is_subgroup(b, 0), elected);
        b.for_loop(walk, &[int32(b, 0); 2], |b, counter, turn| {
            let point = point(b, counter);
            work.iter().for_each(|&op| b.adopt(op));
            old_points.iter().for_each(|op| op.replace_with(&[point]));
            sends.iter().zip(&staging).for_each(|(&op, &buffer)| send(op, buffer, is_sender));
            ring.consume(dot, row.name, turn, elected)
        });
        if !sends.is_empty() {
            plain(b, "tile.drain");
        }
        vec![]
    });
    outcome.map(|_| sweep(function))
}

/// A block starts with its registers spread evenly. Where that is not all that a lane can use, the helpers give theirs up.
fn share_registers(pass: &Pipeline, b: Builder, helpers: i64, is_helper: bool) {
    let (consumers, whole) = (pass.threads.count(), |count: i64| count / REGISTER_STEP * REGISTER_STEP);
    let even = whole(REGISTER_FILE / (consumers + helpers));
    if even < pass.target.registers {
        let count =
            if is_helper { HELPER_REGISTERS } else { whole(even + (even - HELPER_REGISTERS) * helpers / consumers) };
        let takes = (!is_helper).then(|| ("takes", Attr::unit(b.at)));
        b.op("tile.registers", &[], &[], &[&[("count", Attr::i64(b.at, count))], takes.as_slice()].concat());
    }
}
