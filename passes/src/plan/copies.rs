//! Removes the copies whose source and result can be one piece of memory.

use std::collections::HashMap;

use sateen_dialects::graph::Fusion;
use sateen_dialects::ir::{Op, Value};

use crate::fuse::COPY;

/// The source and the result of a fusion that only copies.
fn ends(op: Op) -> Option<[Value; 2]> {
    op.attr(COPY)?;
    let [source, result] = &Fusion::of(op).accesses[..] else { return None };
    Some([source.memory, result.memory])
}

/// Puts a temporary in the memory of its copy, if it is written only before the copy and not read once that changes.
pub fn spare(function: Op, fusions: &mut Vec<Op>) {
    let times: HashMap<Op, usize> = function.body().ops().into_iter().zip(0..).collect();
    // A fusion's reads are ops in its body. Any op outside one may write.
    let uses = |memory: Value| {
        let time = |user: Op| times.get(&user).or_else(|| times.get(&user.parent()?)).copied();
        memory.users().map(|user| (user, time(user).unwrap_or(usize::MAX))).collect::<Vec<_>>()
    };
    for position in (0..fusions.len()).rev() {
        let (copy, now) = (fusions[position], times[&fusions[position]]);
        let Some([source, result]) = ends(copy).filter(|_| copy.attr("once").is_none()) else { continue };
        let Some(empty) = source.defined_by("graph.empty") else { continue };
        let writes = uses(result).into_iter().filter(|&(user, time)| time > now && !user.is("graph.read"));
        let changed = writes.map(|(_, time)| time).min().unwrap_or(usize::MAX);
        let is_harmless = |&(user, time): &(Op, usize)| match user.name() {
            "graph.read" => time < changed,
            "graph.fusion" => time < now && user.attr("once").is_none(),
            _ => false,
        };
        if uses(source).iter().all(is_harmless) {
            fusions.remove(position).erase();
            empty.replace_with(&[result]);
        }
    }
}

/// Removes the copies of an argument that has since been given to their result.
pub fn drop_idle(fusions: &mut Vec<Op>) {
    fusions.extract_if(.., |&mut op| ends(op).is_some_and(|[source, result]| source == result)).for_each(Op::erase);
}
