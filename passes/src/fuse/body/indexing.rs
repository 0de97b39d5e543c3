//! The ops whose elements are read or written only under a test, or at an index from memory.
//!
//! An index that is out of range fails the call, and 0 takes its place so that no access strays.

use sateen_dialects::ir::{Attr, Cmp, Scalar, Value};
use sateen_dialects::keywords::{Binary, Combine};
use sateen_dialects::size::Size;
use sateen_runtime::DType;

use super::Body;
use crate::fuse::index::Element;
use crate::fuse::scalar;

impl Body<'_> {
    /// Whether `element` lies within its tensor along `axis`, and its value if so.
    fn if_inside(&mut self, element: &Element, axis: usize, guard: Option<Value>) -> (Value, Value) {
        let (position, size) = (self.index(&element.at[axis]), self.index(&self.flow.shape(element.tensor)[axis]));
        // A position before the tensor is negative, which is huge when unsigned.
        let is_inside = self.b.compare_unsigned(Cmp::Lt, position, size);
        let guard = guard.map_or(is_inside, |guard| self.b.and(guard, is_inside));
        (is_inside, self.element(element, Some(guard)))
    }

    pub(super) fn concat(&mut self, pieces: &[Element], axis: usize, guard: Option<Value>) -> Value {
        let (b, mut joined) = (self.b, None);
        for piece in pieces.iter().filter(|piece| !self.flow.is_empty(piece.tensor)) {
            let (is_inside, value) = self.if_inside(piece, axis, guard);
            joined = Some(joined.map_or(value, |others| b.select(is_inside, value, others)));
        }
        joined.unwrap_or_else(|| self.zero(pieces[0].tensor))
    }

    pub(super) fn pad(&mut self, operands: &[Element], axis: usize, guard: Option<Value>) -> Value {
        let (is_inside, value) = self.if_inside(&operands[0], axis, guard);
        self.b.select(is_inside, value, self.element(&operands[1], None))
    }

    /// What a scatter leaves in `place`.
    pub(super) fn combine(&mut self, combine: Combine, place: &Element, value: &Element) -> Value {
        let value = self.element(value, None);
        let Some(op) = Binary::from_word(combine.word()) else { return value };
        scalar::binary(self.b, op, self.element(place, None), value, self.dtype(place.tensor))
    }

    /// Makes `index`, counted from either end of an axis of `node`'s first operand, the next loaded symbol. Gives the
    /// test that the axis is not empty, unless that is known.
    pub(super) fn load_index(&mut self, node: Value, index: &Element, axis: i64) -> Option<Value> {
        let (b, rows, index) = (self.b.located(node.location()), self.rows(node, axis), self.widened(node, index));
        let (count, zero) = (self.integer(&rows), b.int(index.ty(), 0));
        let index = b.select(b.compare(Cmp::Lt, index, zero), b.add(index, count), index);
        self.load(node, index, b.compare_unsigned(Cmp::Ge, index, count), "an index", axis);
        rows.as_int().is_none().then(|| b.compare(Cmp::Ne, count, zero))
    }

    /// Makes the start of a narrow or an update the next loaded symbol. The call has checked that its length fits.
    pub(super) fn load_start(&mut self, node: Value, start: &Element, axis: i64) {
        let length = &self.flow.shape(self.flow.range(node))[self.flow.axis(node, axis)];
        let (start, last) = (self.widened(node, start), self.integer(&(self.rows(node, axis) - length)));
        self.load(node, start, self.b.compare_unsigned(Cmp::Gt, start, last), "a start", axis);
    }

    fn rows(&self, node: Value, axis: i64) -> Size {
        let table = self.flow.steps[&node].operands[0];
        self.flow.shape(table)[self.flow.axis(table, axis)].clone()
    }

    fn widened(&mut self, node: Value, index: &Element) -> Value {
        let b = self.b.located(node.location());
        scalar::convert(b, self.element(index, None), self.dtype(index.tensor), DType::I64)
    }

    fn load(&mut self, node: Value, index: Value, is_bad: Value, role: &str, axis: i64) {
        let (b, name) = (self.b.located(node.location()), self.flow.steps[&node].kind.name());
        let size = self.rows(node, axis).as_int().map(|rows| format!(" of size {rows}")).unwrap_or_default();
        let message = b.at.error(format!("{name} has {role} out of range for axis {axis}{size}")).to_string();
        b.op("graph.fault", &[is_bad], &[], &[("message", Attr::string(b.at, &message))]);
        self.loaded.push(b.resize(b.select(is_bad, b.int(index.ty(), 0), index), Scalar::Index));
    }
}
