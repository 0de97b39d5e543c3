//! A typed view of `graph.fault`.

use crate::ir::{Op, Scalar, Value};

/// On a `graph.fault` or a `plan.status`: the error is a failed assertion, and not a bad index.
pub const ASSERTION: &str = "assertion";

/// A test in a fusion that can fail the call.
#[derive(Clone, Copy)]
pub struct Fault {
    /// The `graph.fault`.
    pub op: Op,
    /// Where it fails.
    pub condition: Value,
    /// The index and the bound that the error shows. The condition follows from those two alone.
    pub shown: Option<[Value; 2]>,
    /// In a kernel: the status, the fault's code and the call's number.
    pub status: Option<[Value; 3]>,
}

impl Fault {
    /// The faults in the body of a fusion, in order.
    pub fn all(fusion: Op) -> Vec<Self> {
        fusion.body().ops().into_iter().filter(|op| op.is("graph.fault")).map(Self::of).collect()
    }

    /// Reads a `graph.fault`.
    pub fn of(op: Op) -> Self {
        let is_shown = |value: &Value| value.ty().container().is_none() && value.ty().try_scalar() == Some(Scalar::I64);
        let (shown, status): (Vec<_>, Vec<_>) = op.operands().into_iter().skip(1).partition(is_shown);
        Self { op, condition: op.operand(0), shown: shown.try_into().ok(), status: status.try_into().ok() }
    }

    /// The operand that varies along every axis that any does, and is the last to be known.
    pub fn subject(self) -> Value {
        self.shown.map_or(self.condition, |[index, _]| index)
    }
}
