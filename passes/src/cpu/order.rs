//! Which accesses must happen where they stand, because the kernel also writes their memory.

use sateen_dialects::ir::{Dialect, Op, Value, View};
use sateen_dialects::memref;
use sateen_dialects::tile::{self, LoadOp, ReduceOp, StoreOp, is_tile};

use super::build::is_same;
use crate::kernel::query::is_write;

fn stores(base: Value) -> impl Iterator<Item = Op> {
    base.users().filter(|user| is_write(*user) || user.isa::<memref::StoreOp>())
}

/// Whether `op` is an access that must follow the stores before it and precede those after it.
pub fn cannot_wait(op: Op) -> bool {
    let has_tile_stores = |base: Value| base.users().any(is_write);
    match op.view() {
        View::TileLoad(load) => {
            stores(load.base()).any(|op| !op.cast().is_some_and(|store| updates_in_place(load, store)))
        }
        View::TileGather(gather) => stores(gather.base()).next().is_some(),
        View::TileScatter(_) | View::TileAtomic(_) => true,
        View::MemrefLoad(load) => has_tile_stores(load.memref()),
        View::MemrefStore(store) => has_tile_stores(store.memref()),
        _ => false,
    }
}

/// Whether `store` writes each element just where `load` reads it, and no later nest could need the load.
fn updates_in_place(load: LoadOp, store: StoreOp) -> bool {
    let read = load.window();
    let written = store.window();
    let uses_tiles = |op: Op| !op.blocks().is_empty() || op.operands().into_iter().any(is_tile);
    tile::shape(store.value()) == tile::shape(load.result())
        && is_same(read.origin, written.origin)
        && (0..2).all(|side| is_same(read.strides[side], written.strides[side]))
        && load.following().any(|op| op == *store)
        && !store.following().skip_while(|&op| joins_nest(op, store)).any(uses_tiles)
}

/// Whether `op`, which follows `store`, is sure to leave its nest open. A nest reads each element before it writes any.
fn joins_nest(op: Op, store: StoreOp) -> bool {
    let Some(other) = op.cast::<StoreOp>() else {
        return op.dialect() == Dialect::Arith && !op.operands().into_iter().any(is_tile);
    };
    tile::shape(other.value()) == tile::shape(store.value())
        && (0..2).all(|side| is_same(other.window().extent[side], store.window().extent[side]))
        && stores(other.base()).count() == 1
        && op.block().ops_of::<ReduceOp>().is_empty()
}
