//! The loop over the tiles of an axis that skips the dead blocks of a block-sparse attention or chain.
//!
//! Each run of live blocks is a counted loop with no branch in it, which a GPU can pipeline.

use sateen_dialects::graph::Blocks;
use sateen_dialects::ir::{Builder, Cmp, Value};
use sateen_dialects::scf;

use super::frame::Frame;

/// A loop over those of the tiles `start..end` along `axis` that are live at the position of `frame`.
pub fn for_live_tiles(
    b: Builder,
    frame: &Frame,
    axis: usize,
    [start, end]: [Value; 2],
    initial: &[Value],
    body: impl FnOnce(Builder, Value, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let Some(blocks) = &frame.fusion.blocks else { return b.for_loop([start, end, b.index(1)], initial, body) };
    let has_more = |b: Builder, tile: Value| b.compare(Cmp::Lt, tile, end);
    let mut results = while_loop(b, start, initial, has_more, |b, tile, carried| {
        let first = end_of_run(b, frame, blocks, axis, [tile, end], false);
        let last = end_of_run(b, frame, blocks, axis, [first, end], true);
        (last, b.for_loop([first, last, b.index(1)], carried, body))
    });
    results.split_off(1)
}

/// The first tile from `start` that is live, or with `is_live` dead, or else `end`, which is not 0.
fn end_of_run(
    b: Builder,
    frame: &Frame,
    blocks: &Blocks,
    axis: usize,
    [start, end]: [Value; 2],
    is_live: bool,
) -> Value {
    let side = frame.schedule.size_along(axis);
    let goes_on = |b: Builder, tile: Value| {
        let mut here = frame.turned([None; 2]);
        here.origins[axis] = b.mul(b.min(tile, b.sub(end, b.index(1))), b.index(side));
        let live = here.get(b, blocks.live);
        b.and(b.compare(Cmp::Lt, tile, end), if is_live { live } else { b.not(live) })
    };
    let next_block = |b: Builder, tile: Value, _: &[Value]| {
        let next = blocks.sizes[axis].map_or(end, |size| {
            let tiles = b.index(size / side);
            b.min(b.mul(b.add(b.div(tile, tiles), b.index(1)), tiles), end)
        });
        (next, vec![])
    };
    while_loop(b, start, &[], goes_on, next_block)[0]
}

/// An `scf.while` that tests a counter. It gives that, and then the other values that it carries.
fn while_loop(
    b: Builder,
    counter: Value,
    initial: &[Value],
    test: impl FnOnce(Builder, Value) -> Value,
    body: impl FnOnce(Builder, Value, &[Value]) -> (Value, Vec<Value>),
) -> Vec<Value> {
    let inits = &[&[counter], initial].concat();
    let types: Vec<_> = inits.iter().map(|value| value.ty()).collect();
    let op = b.create(scf::While { inits, types: &types });
    let [tested, carried] =
        [op.before(), op.after()].map(|block| types.iter().map(|&ty| block.add_argument(ty)).collect::<Vec<_>>());
    let before = Builder::at_end(op.before());
    before.create(scf::Condition { condition: test(before, tested[0]), args: &tested });
    let after = Builder::at_end(op.after());
    let (counter, others) = body(after, carried[0], &carried[1..]);
    after.create(scf::Yield { values: &[vec![counter], others].concat() });
    op.results()
}
