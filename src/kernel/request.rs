//! A launch inside a jitted function, as that function's trace is asked for it.
//!
//! Equal launches on tensors of the same types record the same kernel, so a replay compares them and records nothing.

use super::call::KernelCall;
use super::launch::Invocation;
use super::recording::Site;
use crate::Tensor;
use crate::graph::{self, Checked};
use crate::jit::trace::{self, Action, Request, Trace};

/// All of a launch but its tensors.
#[derive(Clone, PartialEq)]
pub(crate) struct KernelLaunch {
    invocation: Invocation,
    is_written: Vec<bool>,
    site: Site,
}

impl KernelLaunch {
    /// Adds its call on `tensors` to `trace`.
    pub fn trace(&self, trace: &mut Trace, tensors: &[&Tensor], at: graph::Site) -> Checked<Vec<Tensor>> {
        let tensors: Vec<_> = tensors.iter().copied().cloned().zip(self.is_written.iter().copied()).collect();
        KernelCall::trace(trace, &self.invocation, &tensors, (self.site, at))
    }
}

impl KernelCall {
    /// Adds a call to this thread's trace, and gives what it makes of each written tensor.
    pub(super) fn request(
        invocation: &Invocation,
        tensors: &[(Tensor, bool)],
        (site, at): (Site, graph::Site),
    ) -> Checked<Vec<Tensor>> {
        let (tensors, is_written): (Vec<_>, _) =
            tensors.iter().map(|(tensor, is_written)| (tensor, *is_written)).unzip();
        let action = Action::Kernel(Box::new(KernelLaunch { invocation: invocation.clone(), is_written, site }));
        trace::ask_tensors(&Request { tensors: &tensors, ..Request::new(&action, at) })
    }
}
