//! What is known of a kernel's uniform integers and addresses without running it.

use std::cell::RefCell;
use std::collections::HashMap;

use sateen_dialects::ir::{Attr, Op, Result, Value};
use sateen_dialects::tile::{self, MULTIPLE_OF, Window};

use crate::schedule::{NEAR_STRIDE, Schedule};

/// Larger than any multiple that matters, and small enough to be squared.
const PLENTY: i64 = 1 << 30;
/// What `tile.read` and `tile.write` promise of a 32-bit offset.
pub const NEAR_BYTES: i64 = 1 << 30;

/// Divisibility, derived from `tile.multiple_of` through arithmetic and loop counters.
pub struct Facts {
    multiples: RefCell<HashMap<Value, i64>>,
    /// Whether the schedule bounds the strides that are not constants.
    near: bool,
}

/// The largest power of two that divides `number`.
fn power_in(number: i64) -> i64 {
    1 << (number | PLENTY).trailing_zeros()
}

impl Facts {
    pub fn of(function: Op) -> Result<Self> {
        Ok(Self { multiples: RefCell::default(), near: Schedule::of(function)?.near })
    }

    /// Whether the steps along `axis` of an access of this shape can be part of a 32-bit offset. Each axis has a
    /// quarter of its range, which leaves half for a displacement.
    pub fn is_near(&self, window: &Window, shape: [i64; 2], axis: usize) -> bool {
        let known = window.strides[axis].as_int().map(|stride| stride.saturating_mul(window.base.scalar().bytes()));
        let most = known.or(self.near.then_some(NEAR_STRIDE - 1));
        shape[axis] == 1 || most.is_some_and(|most| (0..NEAR_BYTES / 4 / shape[axis]).contains(&most))
    }

    /// A power of two that divides an integer, or a memref's address in bytes.
    pub fn multiple(&self, value: Value) -> i64 {
        let known = self.multiples.borrow().get(&value).copied();
        known.unwrap_or_else(|| {
            let multiple = value.op().map_or_else(|| self.of_argument(value), |op| self.of_result(op));
            self.multiples.borrow_mut().insert(value, multiple);
            multiple
        })
    }

    fn of_argument(&self, value: Value) -> i64 {
        let owner = value.block().parent();
        match owner.name() {
            "scf.for" if value.position() == 0 => self.multiple(owner.operand(0)).min(self.multiple(owner.operand(2))),
            "func.func" => {
                let natural = if value.ty().container().is_some() { value.scalar().bytes() } else { 1 };
                let promised = owner.argument_attr(value.position(), MULTIPLE_OF).and_then(Attr::as_int);
                promised.map_or(1, power_in).max(natural)
            }
            _ => 1,
        }
    }

    fn of_result(&self, op: Op) -> i64 {
        let operand = |position| self.multiple(op.operand(position));
        let constant = || op.operand(1).as_int().filter(|&number| number > 0);
        match op.name().strip_prefix("arith.").unwrap_or("") {
            "constant" => op.result().as_int().map_or(1, power_in),
            "addi" | "subi" | "minsi" | "maxsi" | "minui" | "maxui" | "remui" | "remsi" => operand(0).min(operand(1)),
            "muli" => power_in(operand(0) * operand(1)),
            "andi" => operand(0).max(operand(1)),
            "select" => operand(1).min(operand(2)),
            "index_cast" | "index_castui" | "extsi" | "extui" => operand(0),
            "shli" => power_in(operand(0) << constant().unwrap_or(0).min(30)),
            "divui" | "divsi" => constant().filter(|n| n.count_ones() == 1).map_or(1, |n| (operand(0) / n).max(1)),
            _ => 1,
        }
    }

    /// How many neighbours along `axis` a lane could move at once in a load or a store, in `bytes` at most: they
    /// are aligned, and all inside or all outside the extent and the mask.
    pub fn width(&self, access: Op, axis: usize, bytes: i64) -> i64 {
        let data = if access.is("tile.load") { access.result() } else { tile::stored(access) };
        let (window, shape) = (Window::of(access), tile::shape(data));
        if window.strides[axis].as_int() != Some(1) || window.mask.is_some_and(|mask| !is_constant_along(mask, axis)) {
            return 1;
        }
        let element = window.base.scalar().bytes();
        let across = (shape[1 - axis] > 1).then_some(window.strides[1 - axis]);
        let multiples = [window.origin, window.extent[axis]].into_iter().chain(across).map(|size| self.multiple(size));
        multiples.fold(shape[axis].min(self.multiple(window.base).min(bytes) / element), i64::min).max(1)
    }
}

/// Whether all of a tile's elements along `axis` are known to be the same.
fn is_constant_along(value: Value, axis: usize) -> bool {
    tile::shape(value)[axis] == 1
        || value.op().is_some_and(|op| match op.name() {
            "tile.broadcast" | "tile.convert" | "arith.andi" | "arith.ori" | "arith.xori" | "arith.cmpi" => {
                op.operands().into_iter().all(|operand| is_constant_along(operand, axis))
            }
            name => name == "tile.splat" || value.constant().is_some(),
        })
}

/// Whether an `index` is known to lie in `0..2^31`, as a grid point does and any quotient or remainder of one.
pub fn is_small(value: Value) -> bool {
    value.op().is_some_and(|op| match op.name() {
        "arith.divui" | "arith.remui" => is_small(op.operand(0)),
        "arith.andi" => op.operand(1).as_int().is_some_and(|mask| (0..1 << 31).contains(&mask)),
        // A persistent block's loop over its grid points counts up from its own, in an `i32`.
        "arith.index_castui" if op.operand(0).op().is_none() && op.operand(0).position() == 0 => {
            let around = op.operand(0).block().parent();
            let start = around.is("scf.for").then(|| around.operand(0).defined_by("arith.index_cast")).flatten();
            start.is_some_and(|start| start.result().scalar().bits() == 32 && is_small(start.operand(0)))
        }
        name => name == "tile.point",
    })
}
