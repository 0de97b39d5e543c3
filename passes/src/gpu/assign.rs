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
use super::{Threads, axis_of, is_tile, tiles};
use crate::target::Target;

/// How many ops deep a value is computed again to avoid converting it.
const RECOMPUTED_DEPTH: usize = 6;
/// The most elements of one tile in a lane: far more than fit its registers, but few enough to compile.
const MAX_SHARE: i64 = 1024;

pub fn run(function: Op, target: &'static Target) -> Result {
    let threads = Threads::of(function, target)?;
    let (ops, tiles) = (function.descendants(), tiles(function));
    let most = MAX_SHARE * threads.count();
    for tile in &tiles {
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
    let pass = Assignment { target, threads, facts: Facts::default(), classes: Classes::of(&ops), ops };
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
                Layout::blocked(shape, (self.target.vector_bytes / class.scalar().bytes()).min(4), self.threads)
            } else if let Some(larger) = larger {
                larger.slice(shape)
            } else {
                // Classes of one shape choose together, so that what is reduced from one broadcasts to the next.
                let is_alone = |class| factors.contains(&class) || products.contains(&class);
                let is_peer = |other: Value| other == class || !is_alone(class) && !is_alone(other);
                let votes =
                    |op: &Op| subject(*op).is_some_and(|tile| tile::shape(tile) == shape && is_peer(root(tile)));
                self.coalesced(shape, &accesses.iter().copied().filter(votes).collect::<Vec<_>>())
            };
            layouts.insert(class, layout);
        }
        layouts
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
            let crosses = |axis| layout.coordinate(layout.lanes[0], 1 - axis) != 0;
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
