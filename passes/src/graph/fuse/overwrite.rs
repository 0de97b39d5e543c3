//! Updates and scatters, whose kernels write into the memory of their first operand: the *destination*.

use sateen_core::graph::Kind;
use sateen_core::size::Size;
use sateen_dialects::ir::Value;

use super::copies::destination;
use super::flow::Flow;
use super::index::{Element, FIRST_LOADED};

impl Flow {
    /// The tensor that `node` overwrites.
    pub fn destination(&self, node: Value) -> Option<Value> {
        Some(&self.producers[&node]).filter(|producer| producer.kind.overwrites()).map(|producer| producer.input())
    }

    /// The tensor that has an element for each one that `node` writes.
    pub fn range(&self, node: Value) -> Value {
        self.producers[&node].written_values().unwrap_or(node)
    }

    /// The offset at which `node` writes for a point of its range.
    pub fn written(&self, node: Value, point: &[Size]) -> Size {
        match self.destination(node) {
            Some(_) => self.offset(&self.operands(node, point, &Size::symbol(FIRST_LOADED))[0]),
            None => self.offset(&Element { tensor: node, at: point.to_vec() }),
        }
    }

    /// Whether `value` is all of a tensor in memory, with its elements in the same order.
    pub fn is_copy(&self, value: Value) -> bool {
        let producer = &self.producers[&value];
        let Some(&source) = producer.operands.first() else { return false };
        if self.stored_axes(value).is_some() {
            return false;
        } else if self.is_in_memory(source) && self.stored_axes(source).is_some() {
            // This is the transpose in whose order the source lies.
            return true;
        }
        let keeps_elements = matches!(producer.kind, Kind::Reshape { .. })
            || producer.kind == Kind::Convert(self.shapes.tensor(source).dtype);
        keeps_elements
            && if self.is_in_memory(source) { self.shapes.strides(source).is_none() } else { self.is_copy(source) }
    }

    /// Whether `node` is a destination that `plan` may not need to fill, and which must therefore stay alone.
    pub fn may_be_spared(&self, node: Value) -> bool {
        node.has_one_use() && node.users().any(|user| destination(user) == Some(node)) && self.is_copy(node)
    }
}
