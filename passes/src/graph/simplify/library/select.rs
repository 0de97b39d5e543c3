//! Top-k on a CPU. An item keeps the least keys of a row in a heap, and skips each vector that has nothing less.

use sateen_core::graph::POSITION_BITS;
use sateen_core::size::Size;
use sateen_dialects::ir::{Builder, Cmp, Result, Scalar, Value};
use sateen_dialects::{arith, vector};
use sateen_runtime::DType;

use super::call::{Call, uninitialized};
use super::kernel::{Kernel, repeat};
use crate::graph::simplify::rewriter::Rewriter;

/// The words that are tested at once.
const LANES: i64 = 16;

/// The `top` least keys in each row of `words`, in no order. A key is a word with its position below it.
pub fn least_keys(graph: &mut Rewriter, words: Value, top: &Size) -> Result<Value> {
    let mut shape = graph.shapes.shape(words);
    let length = shape.pop().expect("it has an axis");
    let rows = shape.iter().product::<Size>() * top.lesser(&1.into());
    shape.push(top.clone());
    let heaps = uninitialized(graph, DType::I64, &shape)?;
    let call = Call::new(graph, &[heaps, words], 1, [rows, length, top.clone()])?;

    let mut kernel = Kernel::on_items(&call, "top_k", 1);
    let [heaps, words] = [0, 1].map(|position| kernel.memory(call.memories[position]));
    let [rows, length, top] = call.sizes.map(|size| kernel.size(size));
    kernel.for_items(rows, |b, row| {
        let [zero, one, lanes] = [0, 1, LANES].map(|size| b.index(size));
        let heap = Heap { kernel: &kernel, memory: heaps, start: b.mul(row, top), size: top };
        let start = b.mul(row, length);
        let bits = b.int(b.ty(Scalar::I64), POSITION_BITS.into());
        let key = |b: Builder, at: Value| {
            let word = b.resize(kernel.read(b, words, b.add(start, at)), Scalar::I64);
            b.or(b.binary(arith::SHLI, word, bits), b.resize(at, Scalar::I64))
        };
        let offer = |b: Builder, from: Value, to: Value| {
            b.for_each([from, to, one], |b, at| {
                let key = key(b, at);
                b.when(b.compare(Cmp::Lt, key, heap.read(b, zero)), |b| heap.sink(b, zero, key));
            });
        };
        b.for_each([zero, top, one], |b, done| {
            let at = b.sub(b.sub(top, one), done);
            heap.sink(b, at, key(b, at));
        });
        let end = b.sub(length, b.rem(b.sub(length, top), lanes));
        b.for_each([top, end, lanes], |b, at| {
            let ty = words.ty().element().vector(LANES);
            let vector = b.emit(vector::Load { base: words, indices: &[b.add(start, at)], ty });
            // An equal word comes later, and so has the larger key.
            let largest = b.resize(b.binary(arith::SHRSI, heap.read(b, zero), bits), ty.scalar());
            b.when(b.any_lane(b.compare(Cmp::Lt, vector, b.spread(largest, ty))), |b| offer(b, at, b.add(at, lanes)));
        });
        offer(b, end, length);
    });
    kernel.finish().launch(call.sizes[0], call.host.mul(call.sizes[1], call.host.index(4)), &[]);
    Ok(call.result())
}

/// A binary heap of keys, with the largest first.
struct Heap<'a> {
    kernel: &'a Kernel,
    memory: Value,
    start: Value,
    size: Value,
}

impl Heap<'_> {
    fn read(&self, b: Builder, node: Value) -> Value {
        self.kernel.read(b, self.memory, b.add(self.start, node))
    }

    /// Replaces a node whose children are heaps with `key`. It always walks down to a leaf, which spares a branch that
    /// could not be predicted: once the key has found its place, each node below gets back what it held.
    fn sink(&self, b: Builder, node: Value, key: Value) {
        let one = b.index(1);
        let first_child = |b: Builder, node: Value| b.add(b.add(node, node), one);
        let write =
            |b: Builder, node: Value, key: Value| self.kernel.write(b, self.memory, b.add(self.start, node), key);
        let step = |b: Builder, [node, key]: [Value; 2]| {
            let left = first_child(b, node);
            let children = [left, b.min(b.add(left, one), b.sub(self.size, one))].map(|child| self.read(b, child));
            let is_right = b.convert(arith::INDEX_CASTUI, b.compare(Cmp::Gt, children[1], children[0]), Scalar::Index);
            let larger = b.max(children[0], children[1]);
            write(b, node, b.max(key, larger));
            [b.add(left, is_right), b.min(key, larger)]
        };
        let has_child = |b: Builder, [node, _]: [Value; 2]| b.compare(Cmp::Lt, first_child(b, node), self.size);
        let [leaf, key] = repeat(b, [node, key], has_child, step);
        write(b, leaf, key);
    }
}
