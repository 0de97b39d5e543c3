//! Gives every tensor its memory: a donated argument's, an allocation of its own, or a place in the arena.

use std::collections::HashMap;

use sateen_dialects::graph::{BOUND, DONATE, Fusion, STRIDES};
use sateen_dialects::ir::{Attr, Builder, Op, Result, Scalar, Value};
use sateen_dialects::keywords::Measure;
use sateen_dialects::size::{Reader, Size, Writer};
use sateen_runtime::plan::ALIGNMENT;

use super::memref_of;

/// Writes results into the arguments that were donated to them, where no read could see the difference.
pub fn donate(function: Op, fusions: &[Op]) {
    for argument in function.body().arguments() {
        let attr = |name| function.argument_attr(argument.position(), name);
        let Some(position) = attr(DONATE).and_then(Attr::as_int) else { continue };
        let result = function.body().terminator().operand(position as usize);
        let refusal = if attr(STRIDES).is_some() || attr(BOUND).is_some() {
            "it is strided or bound"
        } else if !has_sizes_of(result, argument) {
            "their types or sizes may differ"
        } else if argument.users().any(|user| user.is("plan.launch")) {
            "a hand-written kernel reads it"
        } else if is_read_too_late(argument, result, fusions) {
            "it is still read once the result is being written"
        } else {
            result.op().expect("it is a `graph.empty`").replace_with(&[argument]);
            continue;
        };
        argument.location().remark(&format!("argument {} keeps its memory: {refusal}", argument.position()));
    }
}

fn has_sizes_of(result: Value, argument: Value) -> bool {
    let dynamic = (0..).zip(argument.ty().dims()).filter(|(_, dim)| dim.is_none()).map(|(axis, _)| axis);
    let measures = |size: Value, axis| {
        size.defined_by("graph.dim").is_some_and(|op| (op.operand(0), op.int("axis")) == (argument, Some(axis)))
    };
    let Some(empty) = result.defined_by("graph.empty").filter(|_| result.ty() == argument.ty()) else { return false };
    empty
        .operands()
        .into_iter()
        .zip(dynamic)
        .all(|(size, axis)| equals(size).into_iter().any(|size| measures(size, axis)))
}

/// `size`, and those that a chain of checks makes equal to it. `fuse` may have used any of them for it.
fn equals(size: Value) -> Vec<Value> {
    let (mut found, mut open) = (vec![], vec![size]);
    while let Some(size) = open.pop() {
        if !found.contains(&size) {
            found.push(size);
            let checks = size.users().filter(|op| op.is("plan.check") && op.int("predicate") == Some(0));
            open.extend(checks.flat_map(Op::operands));
        }
    }
    found
}

/// The fusion that writes `result` may read `argument` only if that is all it writes, element by element in place.
fn is_read_too_late(argument: Value, result: Value, fusions: &[Op]) -> bool {
    let later = fusions.iter().skip_while(|fusion| !fusion.operands().contains(&result)).map(|&op| Fusion::of(op));
    later.enumerate().any(|(distance, fusion)| {
        let writes: Vec<_> = fusion.writes().collect();
        let is_in_place = |offset: &Size| {
            distance == 0 && fusion.reduced.is_empty() && writes.len() == 1 && writes[0].offset == *offset
        };
        fusion.accesses.iter().any(|access| access.memory == argument && !is_in_place(&access.offset))
    })
}

/// A stretch of the arena that temporaries use one after another.
struct Region {
    bytes: Size,
    /// The last launch that uses it so far.
    busy_until: usize,
    tenants: Vec<Op>,
}

/// Turns the function's tensors into memrefs, and moves its launches behind all that they need.
pub fn allocate(function: Op) -> Result {
    let (body, terminator) = (function.body(), function.body().terminator());
    let launches: Vec<_> = body.ops().into_iter().filter(|op| op.is("plan.launch")).collect();
    let mut lives = HashMap::<Value, [usize; 2]>::new();
    for (time, launch) in launches.iter().enumerate() {
        for operand in launch.operands() {
            lives.entry(operand).or_insert([time; 2])[1] = time;
        }
    }
    body.arguments().into_iter().for_each(|argument| argument.set_type(memref_of(argument.ty())));
    let (results, mut temporaries) = (terminator.operands(), vec![]);
    for op in body.ops().into_iter().filter(|op| op.name().starts_with("graph.")) {
        let b = Builder::before(op);
        let replacement = match op.name() {
            "graph.dim" | "graph.stride" if op.operand(0).op().is_none() => {
                let what = if op.is("graph.dim") { Measure::Dim } else { Measure::Stride };
                let axis = op.int("axis").unwrap_or(0).rem_euclid(op.operand(0).ty().dims().len() as i64);
                b.value(
                    "plan.measure",
                    &op.operands(),
                    b.ty(Scalar::Index),
                    &[what.attr(b.at), ("axis", Attr::i64(b.at, axis))],
                )
            }
            "graph.constant" => b.value(
                "plan.constant",
                &[],
                memref_of(op.result().ty()),
                &[("value", op.attr("value").expect("it was verified"))],
            ),
            "graph.empty" => {
                let life = lives.get(&op.result());
                let once = life.and_then(|life| launches[life[0]].attr("once")).map(|once| ("once", once));
                if let Some(&life) = life.filter(|_| once.is_none() && !results.contains(&op.result())) {
                    temporaries.push((life, op));
                    continue;
                }
                b.value("plan.alloc", &op.operands(), memref_of(op.result().ty()), once.as_slice())
            }
            name => return Err(op.error(format!("this {name} must go through `fuse` before `plan`"))),
        };
        op.replace_with(&[replacement]);
    }
    let b = Builder::before(terminator);
    fill_arena(b, temporaries);
    launches.into_iter().for_each(|launch| b.adopt(launch));
    Ok(())
}

/// Places each temporary in a region that is free for all its life, one of just its size if there is one.
fn fill_arena(b: Builder, mut temporaries: Vec<([usize; 2], Op)>) {
    let (mut reader, mut regions) = (Reader::default(), Vec::<Region>::new());
    temporaries.sort_by_key(|(life, _)| life[0]);
    for ([first, last], op) in temporaries {
        let ty = op.result().ty();
        let dynamic: Size = op.operands().into_iter().map(|size| reader.read(size)).product();
        let bytes = dynamic * ty.dims().into_iter().flatten().product::<i64>() * ty.scalar().bytes();
        let free = regions.iter_mut().filter(|region| region.busy_until < first);
        match free.min_by_key(|region| (region.bytes != bytes, !bytes.is_at_most(&region.bytes))) {
            Some(region) => {
                region.bytes = region.bytes.greater(&bytes);
                region.busy_until = last;
                region.tenants.push(op);
            }
            None => regions.push(Region { bytes, busy_until: last, tenants: vec![op] }),
        }
    }
    let (mut writer, mut end, alignment) = (Writer::for_symbols(&reader), b.index(0), Size::from(ALIGNMENT as i64));
    for region in &regions {
        for &op in &region.tenants {
            op.replace_with(&[b.value("plan.temporary", &[end], memref_of(op.result().ty()), &[])]);
        }
        end = b.add(end, writer.write(b, &(region.bytes.div_ceil(&alignment) * &alignment)));
    }
    if !regions.is_empty() {
        b.op("plan.arena", &[end], &[], &[]);
    }
}
