//! One block of a dot's result, summed in registers.

use sateen_dialects::ir::{Builder, Value};

use super::ahead::Ahead;
use super::operand::Source;
use super::shape::{Block, Dot};
use crate::cpu::build::{lanes_below, load_scalar, load_vector};

/// The two operands, ready to be read.
pub struct Product {
    pub dot: Dot,
    pub left: Source,
    pub right: Source,
    pub ahead: Ahead,
}

impl Product {
    /// The product's vectors in `block`, row by row. A row that overhangs repeats the last one.
    pub fn multiply(&self, b: Builder, block: Block) -> Vec<Value> {
        let Dot { op, rows, columns, k: length, lanes, .. } = self.dot;
        let ty = op.result().ty().vector(lanes);
        let zero = b.index(0);
        let row_start = |number: i64| {
            let row = b.add(block.row, b.index(number));
            let row = if block.overhangs[0] && number > 0 { b.min(row, b.sub(rows, b.index(1))) } else { row };
            self.left.offset(b, row, zero)
        };
        let row_starts: Vec<_> = (0..block.height).map(row_start).collect();
        let last = block.vectors - 1;
        // Scratch memory is padded, but what lies there may be subnormal, and so slow to multiply.
        let is_masked = block.overhangs[1] && (!matches!(self.right, Source::Scratch(_)) || ty.scalar().is_float());
        let mask = is_masked.then(|| lanes_below(b, lanes, b.sub(columns, b.add(block.column, b.index(last * lanes)))));

        let step = |b: Builder, k: Value, start: Value, partial: &[Value]| -> Vec<Value> {
            let memory = self.right.memory();
            let load = |vector: i64| {
                let at = b.add(start, b.index(vector * lanes));
                let stored = memory.ty().vector(lanes);
                b.resize(load_vector(b, memory, at, mask.filter(|_| vector == last), stored), ty.scalar())
            };
            let operands = (0..block.vectors).map(load).collect::<Vec<_>>();
            let along = b.mul(k, self.left.stride(b, 1));
            let add_row = |(&start, partial): (&Value, &[Value])| {
                let element = load_scalar(b, self.left.memory(), b.add(start, along));
                let element = b.spread(element, ty);
                operands
                    .iter()
                    .zip(partial)
                    .map(|(&operand, &sum)| b.mul_add(element, operand, sum))
                    .collect::<Vec<_>>()
            };
            row_starts.iter().zip(partial.chunks(operands.len())).flat_map(add_row).collect()
        };
        // The right operand's offset has a counter of its own. LLVM would shift a copy of K in place, which must wait
        // for all of the left operand's loads, and those then take the accumulators' registers.
        let sweep = |b: Builder, range: [Value; 3], partial: &[Value]| {
            if matches!(self.right, Source::Rows(..)) {
                return b
                    .for_loop(range, partial, |b, k, sums| step(b, k, self.right.offset(b, k, block.column), sums));
            }
            let advance = b.mul(range[2], self.right.stride(b, 0));
            let initial = [&[self.right.offset(b, range[0], block.column)], partial].concat();
            let next = |b: Builder, k, carried: &[Value]| {
                let sums = step(b, k, carried[0], &carried[1..]);
                [vec![b.add(carried[0], advance)], sums].concat()
            };
            b.for_loop(range, &initial, next).split_off(1)
        };
        let zeros = vec![b.int(ty, 0); (block.height * block.vectors) as usize];
        let one = b.index(1);
        match self.ahead {
            Ahead::Nothing => sweep(b, [zero, length, one], &zeros),
            Ahead::Interleaved(streams) => {
                let part = b.div_ceil(length, b.index(streams));
                b.for_loop([zero, part, one], &zeros, |b, first, partial| sweep(b, [first, length, part], partial))
            }
            Ahead::Next(tile) => {
                let initial = [&[tile.first_slice(b, &self.dot, block)], &zeros[..]].concat();
                let run = |b: Builder, first: Value, carried: &[Value]| {
                    tile.ask(b, carried[0]);
                    let sums = sweep(b, [first, b.min(b.add(first, tile.interval), length), one], &carried[1..]);
                    [vec![b.add(carried[0], one)], sums].concat()
                };
                b.for_loop([zero, length, tile.interval], &initial, run).split_off(1)
            }
        }
    }
}
