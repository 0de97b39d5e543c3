//! `tile.dot` without matrix instructions: both factors go to shared memory, and each lane adds outer products of
//! the rows and columns that its part of the accumulator needs.

use sateen_dialects::ir::{Builder, Op, Result, Value};

use super::shared::{Offset, Transfer};
use super::{Lane, int32, linear, pack, pick, unpack};
use crate::gpu::linear::units;

impl Lane {
    pub(super) fn dot(&mut self, b: Builder, op: Op) -> Result<Value> {
        let [lhs, rhs, accumulator, _, _, depth] = op.operands()[..] else { unreachable!("the op was verified") };
        let (product, scalar) = (self.layout(accumulator), accumulator.scalar());
        if lhs.scalar().is_float() != scalar.is_float() || lhs.scalar().bits() > scalar.bits() {
            return Err(op.error(format!(
                "products of {} cannot be added in {}",
                lhs.ty().element(),
                accumulator.ty().element()
            )));
        }
        // The left factor's depth is its axis 1 and the right one's is its axis 0; `side` is the axis that each keeps.
        let layouts = [lhs, rhs].map(|factor| self.layout(factor));
        let size = layouts[0].shape[1];
        let unrolled = size.min(self.target.vector_bytes / scalar.bytes().max(4));
        let factors = [0, 1].map(|side| {
            // Both are cleared past the depth, since 0 times garbage may be NaN.
            let (factor, valid) = (op.operand(side), self.within(b, &layouts[side], 1 - side, depth));
            let zero = b.int(factor.ty().element(), 0);
            unpack(b, factor).into_iter().zip(valid).map(|(x, valid)| valid.select(b, x, zero)).collect::<Vec<_>>()
        });
        let kept = |side: usize, position| product.coordinate(position, side) * layouts[side].step(side);
        let deep = |side: usize, k: i64| k * layouts[side].step(1 - side);
        let readers = [0, 1].map(|side| {
            let mut reader = product.map(layouts[side].shape, |position| kept(side, position));
            reader.registers.extend(units(unrolled).map(|k| deep(side, k)));
            reader
        });
        let transfer = |side: usize| Transfer {
            registers: factors[side].clone(),
            from: layouts[side].clone(),
            to: readers[side].clone(),
        };
        let staged = self.stage(b, &[0, 1].map(transfer));
        let range = [0, size / unrolled, 1].map(|bound| int32(b, bound));
        let sums = b.for_loop(range, &[accumulator], |b, counter, carried| {
            let fetched = [0, 1].map(|side| {
                let (staged, reader) = (&staged[side], &readers[side]);
                let images: Vec<_> =
                    units(size / unrolled).map(|k| staged.swizzle.address(deep(side, k * unrolled))).collect();
                let of_thread = self.offset(staged, reader);
                let value = b.apply("arith.xori", &[of_thread.value, linear(b, counter, &images)]);
                let bits = images.iter().fold(of_thread.bits, |bits, image| bits | image);
                let registers = staged.read(b, reader, Offset { value, bits });
                registers.into_iter().map(|x| b.resize(x, scalar)).collect::<Vec<_>>()
            });
            let step = |sum, k| {
                let [left, right] = [0, 1].map(|side| {
                    let positions =
                        (0..product.count()).map(|register| kept(side, product.position(register)) + deep(side, k));
                    pack(b, &pick(&fetched[side], &readers[side], positions))
                });
                b.mul_add(left, right, sum)
            };
            vec![(0..unrolled).fold(carried[0], step)]
        });
        Ok(sums[0])
    }
}
