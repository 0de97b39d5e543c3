//! `tile.dot` on a CPU: both factors are packed, and a block of the result is summed in registers.
//!
//! The left factor is packed a few rows at a time, which stay in the first-level cache while every panel of the right
//! factor streams past them from the second. Packing is an ordinary nest, so it computes the factors' producers too.

use sateen_dialects::ir::{Builder, Cmp, Op, Value};
use sateen_dialects::tile;

use super::Kernel;
use super::nest::{Nest, Sink};
use super::prefetch::prefetch;
use super::scratch::{Buffer, MAX_LANES};

/// The rows of a block. Its width takes the remaining registers.
pub const BLOCK_ROWS: i64 = 6;
/// The rows of the blocks that finish what whole ones leave.
const EDGE_ROWS: i64 = 2;

/// The dot that updates a loop's `argument` in place: its only user, whose result is only its next value.
pub fn accumulating(argument: Value) -> Option<Op> {
    let dot = argument.users().next().filter(|op| op.is("tile.dot") && op.operand(2) == argument)?;
    let is_carried = argument.op().is_none() && dot.block() == argument.block();
    let next = is_carried.then(|| argument.block().terminator().operand(argument.position() - 1));
    (argument.has_one_use() && next == Some(dot.result()) && dot.result().has_one_use()).then_some(dot)
}

struct Blocks {
    lhs: Buffer,
    rhs: Buffer,
    sums: Buffer,
    lanes: i64,
    vectors: i64,
    depth: Value,
}

pub fn lower(b: Builder, kernel: &mut Kernel, op: Op) {
    let [lhs, rhs, initial, rows, columns, depth] = op.operands()[..] else { unreachable!("a dot has six operands") };
    let lanes = kernel.target.vector_bytes / rhs.scalar().bytes();
    // One register holds an element of the left factor, and each column of vectors needs one for the right factor's.
    let most = ((kernel.target.registers - 1) / (BLOCK_ROWS + 1)).min(MAX_LANES / lanes);
    let vectors = most.min((tile::shape(rhs)[1] + lanes - 1) / lanes);
    let vectors = 1 << vectors.ilog2();
    let sums = match accumulating(initial) {
        Some(_) => kernel.buffers[&initial],
        None => {
            let sums = kernel.allocate(initial);
            kernel.copy(b, [(initial, sums, None)]);
            sums
        }
    };
    let [height, length] = tile::shape(lhs);
    let (band, panels) =
        (kernel.allocate_shaped(lhs.ty(), [BLOCK_ROWS, length]), kernel.allocate_panels(rhs, vectors * lanes));
    kernel.copy(b, [(rhs, panels, Some([depth, columns]))]);
    kernel.buffers.insert(op.result(), sums);

    b.for_each([b.index(0), rows, b.index(BLOCK_ROWS)], |b, first| {
        let (past, lhs_rows) = (b.add(first, b.index(BLOCK_ROWS)), Buffer { first_row: Some(first), ..band });
        let end = b.min(past, rows);
        Nest::new(Sink::Copy(lhs, lhs_rows), [rows, depth]).only_rows([first, end]).emit(b, kernel);
        let blocks = Blocks { lhs: lhs_rows, rhs: panels, sums, lanes, vectors, depth };
        let across = |b: Builder, row: Value, height: i64| {
            b.for_each([b.index(0), columns, b.index(vectors * lanes)], |b, column| {
                blocks.multiply(b, row, column, height)
            });
        };
        let edge =
            |b: Builder| b.for_each([first, end, b.index(EDGE_ROWS)], |b, row| across(b, row, EDGE_ROWS.min(height)));
        match rows.as_int() {
            Some(rows) if rows % BLOCK_ROWS == 0 => across(b, first, BLOCK_ROWS),
            _ if height < BLOCK_ROWS => edge(b),
            _ => drop(b.if_else(b.compare(Cmp::Le, past, rows), &[], |b, is_whole| {
                if is_whole {
                    across(b, first, BLOCK_ROWS)
                } else {
                    edge(b)
                }
                vec![]
            })),
        }
    });
}

impl Blocks {
    /// Adds the product for the block at `row` and `column` to the sums. It may overhang into the buffers' padding.
    fn multiply(&self, b: Builder, row: Value, column: Value, height: i64) {
        let ty = self.sums.memory.ty().vector(self.lanes);
        let past = |b: Builder, start: Value, distance: i64| b.add(start, b.index(distance));
        let (left, right) = (self.lhs.offset(b, row, b.index(0)), self.rhs.offset(b, b.index(0), column));
        let corner = self.sums.offset(b, row, column);
        for row in 0..height {
            prefetch(b, self.sums.memory, past(b, corner, row * self.sums.pitch), self.vectors * self.lanes);
        }
        let zeros = vec![b.int(ty, 0); (height * self.vectors) as usize];
        let products = b.for_loop([b.index(0), self.depth, b.index(1)], &zeros, |b, k, partial| {
            let (left, right) = (b.add(left, k), b.add(right, b.mul(k, b.index(self.rhs.pitch))));
            let load =
                |vector| b.value("vector.load", &[self.rhs.memory, past(b, right, vector * self.lanes)], ty, &[]);
            let factors: Vec<_> = (0..self.vectors).map(load).collect();
            let add_row = |(row, partial): (i64, &[Value])| {
                let element =
                    b.value("memref.load", &[self.lhs.memory, past(b, left, row * self.lhs.pitch)], ty.element(), &[]);
                let element = b.spread(element, ty);
                factors.iter().zip(partial).map(|(&factor, &sum)| b.mul_add(element, factor, sum)).collect::<Vec<_>>()
            };
            (0..).zip(partial.chunks(factors.len())).flat_map(add_row).collect()
        });
        for (number, product) in (0..).zip(products) {
            let at = past(b, corner, number / self.vectors * self.sums.pitch + number % self.vectors * self.lanes);
            let sum = b.add(b.value("vector.load", &[self.sums.memory, at], ty, &[]), product);
            b.op("vector.store", &[sum, self.sums.memory, at], &[], &[]);
        }
    }
}
