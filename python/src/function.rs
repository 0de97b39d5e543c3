//! A compiled function, called on PyTorch's tensors.

use std::sync::{Arc, LazyLock};

use pyo3::prelude::*;
use sateen::runtime::Stream;
use sateen::runtime::plan::Parameter;
use sateen::{Array, Compiler, Device, Executable};

use crate::graph::Program;
use crate::placement::Placement;
use crate::{Result, dlpack, fail};

pub static COMPILER: LazyLock<Compiler> = LazyLock::new(Compiler::new);

/// How many kernels this process has compiled because the cache lacked them.
#[pyfunction]
pub fn kernels_compiled() -> usize {
    COMPILER.kernels_compiled()
}

/// For each axis of a tensor: the axis of the contiguous result that it is, and its stride if that is not implied.
type Layout = Vec<(usize, Option<usize>)>;

#[pyclass(frozen, module = "sateen._native")]
pub struct Function {
    executable: Executable,
    placement: Placement,
    layouts: Arc<[Layout]>,
    /// Whether a kernel checks indices on a GPU, which only a wait would report.
    may_fault_later: bool,
}

fn arranged(result: &Array, layout: &Layout) -> Result<Array> {
    if layout.len() != result.shape().len() || layout.iter().any(|&(axis, _)| axis >= layout.len()) {
        return fail(format!("{layout:?} is not a layout of {result:?}"));
    }
    let axes = layout.iter().map(|&(axis, stride)| (result.shape()[axis], stride.unwrap_or(result.strides()[axis])));
    let (shape, strides): (Vec<_>, Vec<_>) = axes.unzip();
    Ok(result.view(&shape, &strides, 0)?)
}

impl Function {
    fn run(&self, stream: &Stream, arguments: Vec<Array>) -> Result<Vec<Array>> {
        let results = self.executable.call_donating(stream, arguments)?;
        if self.may_fault_later {
            stream.synchronize()?;
        }
        let deliver = |(result, layout): (&Array, &Layout)| match self.placement.is_remote() {
            true => arranged(&result.to_device(&Device::cpu())?, layout),
            false => arranged(result, layout),
        };
        results.iter().zip(&*self.layouts).map(deliver).collect()
    }
}

#[pymethods]
impl Function {
    /// Compiles `program` to run on `device`, for tensors that are on `home`.
    #[new]
    fn new(
        py: Python<'_>,
        program: &Program,
        home: &str,
        device: &str,
        layouts: Vec<Layout>,
        tf32: bool,
    ) -> Result<Self> {
        let placement = Placement::new(home, device)?;
        let executable = py.detach(|| COMPILER.clone().with_tf32(tf32).compile(&program.0, &placement.device))?;
        let checks = executable.plan().launches.iter().any(|launch| launch.parameters.contains(&Parameter::Status));
        let may_fault_later = checks && !placement.device.is_cpu();
        Ok(Self { executable, placement, layouts: layouts.into(), may_fault_later })
    }

    /// The same function with its bound arguments fixed. Each tensor must be one whose storage nothing replaces.
    fn bind(&self, py: Python<'_>, weights: Vec<Bound<'_, PyAny>>, threads: usize) -> Result<Self> {
        let (mut executable, stream) = (self.executable.clone(), self.placement.stream(py, threads)?);
        let bound = self.executable.plan().arguments.iter().enumerate().filter(|(_, argument)| argument.bound);
        for ((position, _), weight) in bound.zip(weights) {
            // SAFETY: the array owns the tensor, and the caller leaves that its storage.
            executable.bind(position, &unsafe { self.placement.import(&weight, weight.clone().unbind(), &stream) }?)?;
        }
        Ok(Self { executable, placement: self.placement.clone(), layouts: self.layouts.clone(), ..*self })
    }

    /// Runs it without the GIL. A result that was written in the place of a donated argument is that argument.
    fn __call__<'py>(
        &self,
        py: Python<'py>,
        tensors: Vec<Bound<'py, PyAny>>,
        threads: usize,
    ) -> Result<Vec<Bound<'py, PyAny>>> {
        let stream = self.placement.stream(py, threads)?;
        // SAFETY: `tensors` outlives the arrays, and PyTorch reuses a GPU's memory only in the order of its stream.
        let arguments = tensors.iter().map(|tensor| unsafe { self.placement.import(tensor, (), &stream) });
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        let passed = self.executable.plan().arguments.iter().filter(|argument| !argument.bound);
        let donated = passed.zip(&arguments).zip(&tensors).filter(|((argument, _), _)| argument.donated);
        let donated: Vec<_> = donated.map(|((_, array), tensor)| (tensor, array.address())).collect();
        let results = py.detach(|| self.run(&stream, arguments))?;
        let deliver = |result: Array| match donated.iter().find(|(_, address)| *address == result.address()) {
            Some(&(tensor, _)) if !self.placement.is_remote() && !result.is_empty() => Ok(tensor.clone()),
            _ => dlpack::lend(py, result, self.placement.home),
        };
        results.into_iter().map(deliver).collect()
    }
}
