//! A kernel inside a jitted function: one node of its graph.
//!
//! Tensors never change, so the node gives a new one for each that the kernel writes.

use std::fmt;
use std::sync::Arc;

use sateen_dialects::ir::{self, Builder, Value};
use sateen_runtime::encoding::blake3::{self, Hash};

use super::launch::{Invocation, private_copy};
use super::recording::{Recording, Site, TensorKind};
use crate::graph::{self, Checked, Node, blame};
use crate::jit::trace::{Lifted, Trace};
use crate::{Array, Result, Tensor};

/// A recorded kernel with all of its launch but the tensors.
pub struct KernelCall {
    invocation: Invocation,
    recording: Recording,
    site: Site,
    /// The positions of the tensors that it writes, of which there is at least one.
    pub written: Vec<usize>,
    hash: Hash,
}

impl KernelCall {
    /// Adds a call to the trace, and gives what it makes of each written tensor.
    pub(super) fn trace(
        trace: &mut Trace,
        invocation: &Invocation,
        tensors: &[(Tensor, bool)],
        (site, at): (Site, graph::Site),
    ) -> Checked<Vec<Tensor>> {
        let device = tensors[0].0.device();
        trace.enter(device, at)?;
        let lifted = tensors.iter().map(|(tensor, _)| trace.lift(tensor, at)).collect::<Checked<Vec<_>>>()?;
        if let Some((stray, _)) = tensors.iter().find(|(tensor, _)| tensor.device() != device) {
            return Err(graph::mistake(
                at,
                format!("{} has tensors on {device} and on {}", invocation.name, stray.device()),
            ));
        }
        let kind = |(operand, &(_, is_written)): (&Lifted, &(Tensor, bool))| {
            let ty = trace.actual(&operand.ty);
            TensorKind { dtype: ty.dtype, dims: ty.dims, is_aligned: true, is_written }
        };
        let given = invocation.signature(lifted.iter().zip(tensors).map(kind).collect());
        let recording = invocation.record_for(site, given, device).map_err(|error| blame(at, &error))?;
        for (operand, taken) in lifted.iter().zip(&recording.signature.tensors) {
            for (dim, _) in operand.ty.dims.iter().zip(&taken.dims).filter(|(_, size)| size.is_some()) {
                trace.sizes.specialize(&dim.size);
            }
        }
        let written: Vec<_> = (0..tensors.len()).filter(|&position| tensors[position].1).collect();
        let hash = blake3::hash(format!("{recording:?}{:?}", invocation.words()).as_bytes());
        let kernel = Arc::new(Self { invocation: invocation.clone(), recording, site, written: written.clone(), hash });
        let call =
            trace.add(Node::Call { kernel, tensors: lifted.iter().map(|operand| operand.node).collect() }, at)?;
        let result = |(position, operand): (usize, usize)| {
            let node = if position == 0 { call } else { trace.add(Node::Written { call, position }, at)? };
            Ok(trace.tensor(Lifted { node, ty: lifted[operand].ty.clone() }, device))
        };
        written.into_iter().enumerate().map(result).collect()
    }

    pub fn name(&self) -> &'static str {
        self.invocation.name
    }

    /// Writes it as a `graph.call`.
    pub fn import(&self, b: Builder, tensors: &[Value]) -> ir::Result<ir::Op> {
        self.recording.import_call(b, tensors, &self.written, &self.invocation.words())
    }

    /// Runs it alone, and gives the tensors that it wrote.
    pub fn run(&self, arrays: Vec<Array>) -> Result<Vec<Array>> {
        let prepare = |(position, array)| private_copy(array, self.written.contains(&position));
        let arrays = arrays.into_iter().enumerate().map(prepare).collect::<Result<Vec<_>>>()?;
        self.invocation.run(self.site, &arrays, None, None)?;
        Ok(arrays.into_iter().filter_map(|(array, is_written)| is_written.then_some(array)).collect())
    }
}

impl PartialEq for KernelCall {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

/// A graph's hash is made from this.
impl fmt::Debug for KernelCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name(), self.hash)
    }
}
