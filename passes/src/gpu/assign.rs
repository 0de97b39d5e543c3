//! The `layout` pass.
//!
//! Tiles that elementwise ops and loops tie together form a class, which gets one layout. The largest classes choose
//! first, to suit a `tile.dot` or else their loads and stores. A smaller class follows the one that it is reduced from
//! or broadcast to. Where two layouts still meet, a cheap value is computed again and any other is converted.

use std::cmp::Reverse;
use std::collections::HashMap;

use sateen_dialects::ir::{Builder, Op, Result, Value};
use sateen_dialects::tile::{self, Window};

use super::facts::Facts;
use super::layout::Layout;
use super::linear::units;
use super::matrix::{instructions, product_layout};
use super::{Threads, axis_of, factors, is_tile, tiles};
use crate::schedule::Schedule;
use crate::target::{MatrixInstruction, Target};

/// How many ops deep a value is computed again to avoid converting it.
const RECOMPUTED_DEPTH: usize = 6;
/// The most elements of one tile in a lane: far more than fit its registers, but few enough to compile.
const MAX_SHARE: i64 = 1024;
/// The least that global memory moves at once.
const SECTOR_BYTES: i64 = 32;
/// What a lane should gather along the depth, where it must transpose a factor itself.
const TURNED_BYTES: i64 = 8;

pub fn run(function: Op, target: &'static Target) -> Result {
    let threads = Threads::of(function, target)?;
    let most = MAX_SHARE * threads.count();
    for tile in tiles(function) {
        let shape = tile.ty().dims().into_iter().map(|size| size.filter(|size| size.count_ones() == 1));
        if !matches!(shape.collect::<Vec<_>>()[..], [Some(rows), Some(columns)] if rows <= most / columns) {
            let expected = format!("two sizes that are powers of two, and at most {most} elements");
            return Err(tile
                .location()
                .error(format!("a tile in this block needs {expected}, but found {}", tile.ty())));
        }
        if tile.defined_by("arith.constant").is_some() && tile.constant().is_none() {
            return Err(tile.location().error("a constant tile must have the same value in every element"));
        }
    }
    factors::prepare(function, target)?;
    let (ops, tiles, matrix) = (function.descendants(), tiles(function), Schedule::of(function)?.matrix);
    let sizes: Vec<_> = target.matrix_instructions.iter().map(|row| row.shape()[0]).collect();
    if let Some(rows) = matrix.filter(|rows| !sizes.contains(rows)) {
        return Err(function.error(format!("{} has no matrix instruction of {rows} rows", target.name)));
    }
    let pass = Assignment { target, threads, matrix, facts: Facts::of(function)?, classes: Classes::of(&ops), ops };
    let layouts = pass.choose(&tiles);
    let layout = |value: Value| &layouts[&pass.classes.root(value)];
    let (leaves, others): (Vec<_>, Vec<_>) = tiles.iter().partition(|&&tile| is_leaf(tile));
    others.into_iter().for_each(|tile: Value| tile.set_type(layout(tile).ty(tile)));
    let wanted: Vec<_> = pass.ops.iter().map(|&op| (op, pass.own_layout(op, layout))).collect();
    for (op, own) in wanted {
        let mut operands = op.operands();
        for (position, operand) in operands.iter_mut().enumerate().filter(|(_, operand)| is_tile(**operand)) {
            let wanted = match (receiver(op, position), &own) {
                (Some(receiver), _) => layout(receiver).clone(),
                (None, Some(own)) if !takes_any_layout(op) => own.slice(tile::shape(*operand)),
                _ if is_leaf(*operand) => layout(*operand).clone(),
                _ => continue,
            };
            *operand = in_layout(Builder::before(op), *operand, &wanted);
        }
        op.set_operands(&operands);
        match (op.name(), own) {
            ("tile.load", Some(own)) => produce_in(op, &own),
            ("tile.reduce", Some(own)) => produce_in(op, &own.slice(tile::shape(op.result()))),
            _ => {}
        }
    }
    leaves.into_iter().filter_map(Value::op).for_each(Op::erase);
    Ok(())
}

/// Whether an op's operands go through shared memory in any case.
fn takes_any_layout(op: Op) -> bool {
    matches!(op.name(), "tile.dot" | "tile.convert" | "tile.transpose")
}

/// Whether a tile is made from no other, and so is made afresh for each user.
fn is_leaf(value: Value) -> bool {
    is_tile(value) && value.op().is_some_and(|op| matches!(op.name(), "arith.constant" | "tile.splat" | "tile.iota"))
}

/// The value that an operand becomes through control flow or as an accumulator, and whose type it must have.
fn receiver(op: Op, position: usize) -> Option<Value> {
    match op.name() {
        "scf.for" => Some(op.results()[position - 3]),
        "scf.yield" => op.parent()?.results().get(position).copied(),
        "tile.dot" if position == 2 => Some(op.result()),
        _ => None,
    }
}

/// The tile whose layout decides how `op` is spread over lanes.
fn subject(op: Op) -> Option<Value> {
    match op.name() {
        "tile.store" => Some(tile::stored(op)),
        "tile.fault" => tile::mask(op),
        "tile.reduce" => Some(op.operand(0)),
        _ => op.results().into_iter().find(|&result| is_tile(result)),
    }
}

/// A union-find forest of tiles.
struct Classes(HashMap<Value, Value>);

impl Classes {
    fn of(ops: &[Op]) -> Self {
        let mut classes = Self(HashMap::new());
        for &op in ops {
            for (position, operand) in op.operands().into_iter().enumerate().filter(|(_, operand)| is_tile(*operand)) {
                let elementwise = !takes_any_layout(op) && !op.is("tile.broadcast");
                let partner = receiver(op, position).or(subject(op).filter(|_| elementwise));
                if let Some(partner) = partner.filter(|_| !is_leaf(operand)) {
                    classes.join(operand, partner);
                }
            }
            if op.is("scf.for") {
                let carried = op.body().arguments().into_iter().skip(1).zip(op.results());
                carried.for_each(|(argument, result)| classes.join(result, argument));
            }
        }
        classes
    }

    fn root(&self, value: Value) -> Value {
        std::iter::successors(Some(value), |value| self.0.get(value).copied()).last().unwrap_or(value)
    }

    fn join(&mut self, older: Value, newer: Value) {
        let (older, newer) = (self.root(older), self.root(newer));
        if older != newer {
            self.0.insert(newer, older);
        }
    }
}

struct Assignment {
    target: &'static Target,
    threads: Threads,
    /// The rows of the matrix instructions that the schedule prefers.
    matrix: Option<i64>,
    facts: Facts,
    classes: Classes,
    ops: Vec<Op>,
}

impl Assignment {
    /// A layout for the root of each class.
    fn choose(&self, tiles: &[Value]) -> HashMap<Value, Layout> {
        let root = |value| self.classes.root(value);
        let named = |name: &'static str| self.ops.iter().copied().filter(move |op| op.is(name));
        let reduced = named("tile.reduce").map(|op| (op.result(), op.operand(0)));
        let spread = named("tile.broadcast").map(|op| (op.operand(0), op.result()));
        let links: Vec<_> = reduced.chain(spread).map(|(small, large)| (root(small), root(large))).collect();
        let products: Vec<_> = named("tile.dot").map(|op| root(op.result())).collect();
        let factors: Vec<_> = named("tile.dot").flat_map(|op| [0, 1].map(|side| root(op.operand(side)))).collect();
        let accesses: Vec<_> = named("tile.store").chain(named("tile.load")).collect();

        let mut roots: Vec<_> = tiles.iter().copied().filter(|&tile| root(tile) == tile).collect();
        roots.sort_by_key(|&tile| Reverse(tile::shape(tile).iter().product::<i64>()));
        let mut layouts = HashMap::<Value, Layout>::new();
        for class in roots {
            let shape = tile::shape(class);
            let larger = links.iter().filter(|(small, _)| *small == class).find_map(|(_, large)| layouts.get(large));
            let layout = if products.contains(&class) {
                self.product(class)
            } else if let Some(larger) = larger {
                larger.slice(shape)
            } else {
                // Classes of one shape choose together, so that what is reduced from one broadcasts to the next.
                let is_alone = |class| factors.contains(&class) || products.contains(&class);
                let is_peer = |other: Value| other == class || !is_alone(class) && !is_alone(other);
                let votes =
                    |op: &Op| subject(*op).is_some_and(|tile| tile::shape(tile) == shape && is_peer(root(tile)));
                let layout = self.coalesced(shape, &accesses.iter().copied().filter(votes).collect::<Vec<_>>());
                self.turned(class, &layout).unwrap_or(layout)
            };
            layouts.insert(class, layout);
        }
        layouts
    }

    fn dots(&self) -> impl Iterator<Item = Op> {
        self.ops.iter().copied().filter(|op| op.is("tile.dot"))
    }

    /// The first dot whose result is in the class of `tile`.
    fn dot_of(&self, tile: Value) -> Option<Op> {
        self.dots().find(|dot| self.classes.root(dot.result()) == self.classes.root(tile))
    }

    /// Whether a subgroup should hold whole rows of products, since one is reduced along them or is a left factor.
    fn is_by_rows(&self) -> bool {
        let reads_rows = |op: &&Op| op.is("tile.dot") || op.is("tile.reduce") && axis_of(**op) == 1;
        self.ops.iter().filter(reads_rows).any(|op| self.dot_of(op.operand(0)).is_some())
    }

    /// The instruction that a dot's layout is made for: one that the schedule prefers and that leaves no subgroup idle.
    fn instruction(&self, dot: Op) -> Option<&'static MatrixInstruction> {
        let ([rows, columns], by_rows) = (tile::shape(dot.result()), self.is_by_rows());
        instructions(dot, self.target).min_by_key(|row| {
            let [height, width, _] = row.shape();
            let parts = row.subgroups() * rows / height * if by_rows { 1 } else { columns / width };
            (
                self.matrix.is_some_and(|wanted| wanted != height),
                self.threads.subgroups / parts.min(self.threads.subgroups),
            )
        })
    }

    /// The layout of a class that holds a dot's result.
    fn product(&self, class: Value) -> Layout {
        let shape = tile::shape(class);
        match self.dot_of(class).and_then(|dot| self.instruction(dot)) {
            Some(instruction) => product_layout(instruction, shape, self.threads, self.is_by_rows()),
            None => Layout::blocked(
                shape,
                (self.target.vector_bytes / class.scalar().bytes()).min(4),
                self.threads,
                self.is_by_rows(),
            ),
        }
    }

    /// For a factor whose instruction wants runs of the depth, but which arrives in runs across it: a layout in which
    /// lanes transpose it on its way to shared memory, if nothing later could.
    fn turned(&self, class: Value, layout: &Layout) -> Option<Layout> {
        let is_factor = |&(dot, side): &(Op, usize)| self.classes.root(dot.operand(side)) == class;
        let (dot, side) = self.dots().flat_map(|dot| [(dot, 0), (dot, 1)]).find(is_factor)?;
        let bytes = self.instruction(dot)?.factors.bytes();
        let is_helped = self.target.matrix_loads.iter().any(|load| load.transposes && load.element_bytes == bytes);
        let (share, width) = (layout.count() as i64, 1 << layout.run(side, self.target.vector_bytes / bytes).len());
        let depth = (share / width).clamp(TURNED_BYTES / bytes, self.target.vector_bytes / bytes);
        let crosses = layout
            .coordinate(layout.registers.first().filter(|_| width > 1).unwrap_or(&layout.lanes[0]).to_owned(), side)
            != 0;
        (crosses && !is_helped && !self.target.copies_asynchronously && depth <= share.min(layout.shape[1 - side]))
            .then(|| Layout::turning(layout.shape, side, [width.min(share / depth), depth], self.threads))
    }

    /// Whether an access in a matrix instruction's layout would use only parts of sectors, and had better go through
    /// shared memory.
    fn is_scattered(&self, access: Op, layout: &Layout, axis: usize) -> bool {
        let bytes = access.operand(0).scalar().bytes();
        let run = layout.run(axis, self.facts.width(access, axis, self.target.vector_bytes));
        let is_covered = |unit: i64| run.iter().chain(&layout.lanes).any(|&image| image == unit * layout.step(axis));
        layout.size() * bytes <= self.target.shared_bytes
            && !units((SECTOR_BYTES / bytes).min(layout.shape[axis])).all(is_covered)
    }

    /// The layout that coalesces most of `accesses`, with vectors that all of those can use.
    fn coalesced(&self, shape: [i64; 2], accesses: &[Op]) -> Layout {
        let widths = |axis| {
            let along = accesses.iter().filter(move |&&op| contiguous_axis(op, shape) == Some(axis));
            along.map(move |&op| self.facts.width(op, axis, self.target.vector_bytes))
        };
        let axis = usize::from(widths(1).count() >= widths(0).count());
        let reduces = |op: &Op| op.is("tile.reduce") && tile::shape(op.operand(0)) == shape && axis_of(*op) == axis;
        let layout = if self.ops.iter().any(reduces) { Layout::for_reducing } else { Layout::coalesced };
        layout(shape, axis, widths(axis).min().unwrap_or(1), self.threads)
    }

    /// The layout that `op` works in: that of its class, unless it is an access that would go against the grain.
    fn own_layout<'l>(&self, op: Op, layout: impl Fn(Value) -> &'l Layout) -> Option<Layout> {
        let layout = layout(subject(op)?);
        if matches!(op.name(), "tile.load" | "tile.store") && layout.shape.iter().all(|&size| size > 1) {
            let is_fragment = self.dot_of(subject(op)?).is_some_and(|dot| self.instruction(dot).is_some());
            let crosses = |axis| match is_fragment {
                // The cache keeps what a load leaves of a sector for the next one.
                true => op.is("tile.store") && self.is_scattered(op, layout, axis),
                false => layout.coordinate(layout.lanes[0], 1 - axis) != 0,
            };
            if contiguous_axis(op, layout.shape).is_some_and(crosses) {
                return Some(self.coalesced(layout.shape, &[op]));
            }
        }
        Some(layout.clone())
    }
}

fn contiguous_axis(access: Op, shape: [i64; 2]) -> Option<usize> {
    [1, 0].into_iter().find(|&axis| shape[axis] > 1 && Window::of(access).strides[axis].as_int() == Some(1))
}

/// Makes `op` produce its result in `layout`, and converts that for its users.
fn produce_in(op: Op, layout: &Layout) {
    let (result, ty) = (op.result(), layout.ty(op.result()));
    if let Some(next) = op.next().filter(|_| result.ty() != ty) {
        let convert = Builder::before(next).located(op.location()).op("tile.convert", &[], &[result.ty()], &[]);
        result.replace_with(convert.result());
        result.set_type(ty);
        convert.set_operands(&[result]);
    }
}

fn is_cheap(value: Value, depth: usize) -> bool {
    let is_plain = |op: &Op| op.name().starts_with("arith.") || op.is("tile.broadcast");
    let from_cheap = |op: Op| op.operands().into_iter().all(|operand| is_cheap(operand, depth - 1));
    !is_tile(value) || is_leaf(value) || depth > 0 && value.op().filter(is_plain).is_some_and(from_cheap)
}

/// `value` in `layout`.
fn in_layout(b: Builder, value: Value, layout: &Layout) -> Value {
    let ty = layout.ty(value);
    if value.ty() == ty && !is_leaf(value) {
        return value;
    }
    let Some(op) = value.op().filter(|_| is_cheap(value, RECOMPUTED_DEPTH)) else {
        return b.value("tile.convert", &[value], ty, &[]);
    };
    if let Some(constant) = value.constant() {
        return b.located(op.location()).value("arith.constant", &[], ty, &[("value", constant.repeated(ty))]);
    }
    let again =
        |operand| if is_tile(operand) { in_layout(b, operand, &layout.slice(tile::shape(operand))) } else { operand };
    b.remake(op, &op.operands().into_iter().map(again).collect::<Vec<_>>(), &[ty]).result()
}
