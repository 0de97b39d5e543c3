//! Typed views of the `tile` dialect's ops, and the conventions of a kernel.
//!
//! A kernel is a module that holds one `func.func` with a [`SCHEDULE`]. Its arguments are memrefs of one axis and
//! `index` values. A tile is a tensor of rows and columns; elementwise work on it is `arith` and `math`.
//!
//! An *extent* says how many rows and columns are valid, from 0 up to the tile's size. What lies outside it may be
//! any bits, and integer division there is guarded like any other, so nothing traps.

use crate::ir::{Attr, Builder, Container, Op, Scalar, Value};
use crate::keywords::Combiner;

/// On a kernel's function: the dictionary that says how its work is cut up.
pub const SCHEDULE: &str = "tile.schedule";
/// On a GPU kernel's module: its text keeps each op's place in the source, and its binary gets a line table.
pub const LINES: &str = "tile.lines";
/// On a kernel's argument: what an `index`, or a memref's address in bytes, is a multiple of.
pub const MULTIPLE_OF: &str = "tile.multiple_of";
/// On a GPU's `tile.load`, `tile.gather` or `tile.read`: what it does not fetch is 0.
pub const ZEROED: &str = "zeroed";
/// On a `tile.dot`, and on the `graph.fold` that becomes one: the type to which its factors may be rounded.
pub const PRECISION: &str = "precision";

/// The place in memory of a `tile.load`, `tile.copy` or `tile.store`, in elements.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Window {
    pub base: Value,
    pub origin: Value,
    pub strides: [Value; 2],
    pub extent: [Value; 2],
    /// A tile of booleans in the shape of the access; where it is false, memory is not touched.
    pub mask: Option<Value>,
}

impl Window {
    /// The window of a load or a store.
    pub fn of(op: Op) -> Self {
        let operands = op.operands();
        let (strides, extent) = ([operands[2], operands[3]], [operands[4], operands[5]]);
        Self { base: operands[0], origin: operands[1], strides, extent, mask: mask(op) }
    }

    fn operands(&self, value: Option<Value>) -> Vec<Value> {
        [self.base, self.origin]
            .into_iter()
            .chain(self.strides)
            .chain(self.extent)
            .chain(value)
            .chain(self.mask)
            .collect()
    }

    /// Builds a `tile.load`.
    pub fn load(&self, b: Builder, shape: [i64; 2]) -> Value {
        b.value("tile.load", &self.operands(None), self.base.ty().tile(shape), &[])
    }

    /// Builds a `tile.store`.
    pub fn store(&self, b: Builder, value: Value) -> Op {
        b.op("tile.store", &self.operands(Some(value)), &[], &[])
    }
}

/// Whether `value` is a tile, and not a scalar or memory.
pub fn is_tile(value: Value) -> bool {
    value.ty().container() == Some(Container::Tensor)
}

/// The tile that a `tile.store` writes, or the indices of a `tile.fault`.
pub fn stored(store: Op) -> Value {
    store.operand(6)
}

/// The mask of a load, store, copy, gather or fault, which is its last operand.
pub fn mask(access: Op) -> Option<Value> {
    let position = match access.name() {
        "tile.gather" => 4,
        "tile.load" => 6,
        _ => 7,
    };
    access.operands().get(position).copied()
}

/// Builds the `tile.report` that a `tile.fault` makes of one of its indices.
pub fn report(b: Builder, fault: Op, index: Value) {
    let operands = fault.operands();
    b.op("tile.report", &[&operands[..3], &[index, operands[3]]].concat(), &[], &[]);
}

/// The type to which the factors of a dot may be rounded.
pub fn precision(dot: Op) -> Option<Scalar> {
    dot.attr(PRECISION)?.as_type()?.try_scalar()
}

/// The valid rows and columns of a load, store, gather, fault, reduce or dot.
pub fn extent(op: Op) -> [Value; 2] {
    let first = match op.name() {
        "tile.reduce" => 1,
        "tile.gather" => 2,
        "tile.dot" => 3,
        _ => 4,
    };
    [op.operand(first), op.operand(first + 1)]
}

/// The column of offsets at which the rows of a `tile.gather` start, if each row is contiguous.
pub fn row_starts(op: Op) -> Option<Value> {
    let sum = op.is("tile.gather").then(|| op.operand(1).defined_by("arith.addi"))??;
    let [x, y] = [0, 1].map(|side| sum.operand(side).defined_by("tile.broadcast").map(|op| op.operand(0)));
    let counts = |tile: Value| tile.defined_by("tile.iota").is_some_and(|iota| iota.int("axis") == Some(1));
    [(x?, y?), (y?, x?)].into_iter().find(|&(starts, other)| shape(starts)[1] == 1 && counts(other)).map(|pair| pair.0)
}

/// The rows and columns of a tile; a scalar counts as one of each.
pub fn shape(value: Value) -> [i64; 2] {
    value.ty().shape().try_into().unwrap_or([1, 1])
}

/// Builds a `tile.reduce`.
pub fn reduce(b: Builder, combiner: Combiner, input: Value, axis: usize, extent: [Value; 2]) -> Value {
    let mut shape = shape(input);
    shape[axis] = 1;
    let attrs = [combiner.attr(b.at), ("axis", Attr::i64(b.at, axis as i64))];
    b.value("tile.reduce", &[input, extent[0], extent[1]], input.ty().tile(shape), &attrs)
}
