//! The ops of a single lane's code, which the passes, the back ends and thread kernels all build.

use sateen_dialects::ir::{Attr, Builder, Container, Scalar, Type, Value};

/// An `i32` constant.
pub fn int32(b: Builder, value: i64) -> Value {
    b.int(b.ty(Scalar::I32), value)
}

/// `gpu.thread_id` or `gpu.block_id` along x, which is below `bound`.
pub fn hardware_id(b: Builder, name: &str, bound: i64) -> Value {
    let index = b.ty(Scalar::Index);
    let x = Attr::parse(b.at, "#gpu<dim x>").expect("it is an attribute");
    b.value(name, &[], index, &[("dimension", x), ("upper_bound", Attr::int(index, bound))])
}

/// Another lane's `value`. With the `mode` `idx`, `source` is that lane; with `xor`, how its number differs.
pub fn shuffle(b: Builder, mode: &str, value: Value, source: Value, lanes: i64) -> Value {
    let mode = Attr::parse(b.at, &format!("#gpu<shuffle_mode {mode}>")).expect("it is an attribute");
    b.op("gpu.shuffle", &[value, source, int32(b, lanes)], &[value.ty(), b.ty(Scalar::I1)], &[("mode", mode)]).result()
}

pub fn barrier(b: Builder) {
    b.op("gpu.barrier", &[], &[], &[]);
}

/// All of the block's shared memory, as bytes.
pub fn shared_memory(b: Builder) -> Value {
    let workgroup = Attr::parse(b.at, "#gpu.address_space<workgroup>");
    b.value("gpu.dynamic_shared_memory", &[], b.ty(Scalar::I8).shaped(Container::MemRef, &[None], workgroup), &[])
}

/// `count` of the elements of `ty`.
pub fn vector_of(ty: Type, count: usize) -> Type {
    if count == 1 { ty.element() } else { ty.vector(count as i64) }
}

/// The elements as one vector, or a single one as it is.
pub fn pack(b: Builder, elements: &[Value]) -> Value {
    match elements {
        [only] => *only,
        _ => b.value("vector.from_elements", elements, vector_of(elements[0].ty(), elements.len()), &[]),
    }
}

/// The inverse of [`pack`], which looks through one.
pub fn unpack(b: Builder, value: Value) -> Vec<Value> {
    value.defined_by("vector.from_elements").map_or_else(|| elements(b, value), |packing| packing.operands())
}

/// The elements of a vector, or a scalar itself.
pub fn elements(b: Builder, value: Value) -> Vec<Value> {
    let [count] = value.ty().shape()[..] else { return vec![value] };
    b.op("vector.to_elements", &[value], &vec![value.ty().element(); count as usize], &[]).results()
}
