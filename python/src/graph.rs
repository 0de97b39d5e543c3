//! Graphs, and the programs that they become.

use std::sync::LazyLock;

use pyo3::prelude::*;
use sateen::internal::{Relation, restore_program, save_program};
use sateen::{Argument, Compiler, DType, Emit, Shape};

use crate::Result;
use crate::dim::Size;
use crate::tensor::{Operand, Tensor, dtype_named};

pub static COMPILER: LazyLock<Compiler> = LazyLock::new(Compiler::new);

/// Sizes or strides, with `None` for one that is left to the call.
fn declared(sizes: Vec<Option<i64>>) -> Shape {
    sizes.into_iter().map(|size| size.map_or(sateen::Dim::ANY, Into::into)).collect()
}

#[pyclass(frozen, module = "sateen._native")]
pub struct Graph(pub sateen::Graph);

#[pymethods]
impl Graph {
    #[new]
    fn new(name: &str) -> Self {
        Self(sateen::Graph::new(name))
    }

    #[pyo3(signature = (name, dtype, shape, *, strides = None, bound = false, donated_to = None))]
    fn argument(
        &self,
        name: &str,
        dtype: &str,
        shape: Vec<Option<i64>>,
        strides: Option<Vec<Option<i64>>>,
        bound: bool,
        donated_to: Option<usize>,
    ) -> Result<Tensor> {
        let mut argument = Argument::new(dtype_named(dtype)?, declared(shape)).named(name);
        if let Some(strides) = strides {
            argument = argument.strided(declared(strides));
        }
        if let Some(result) = donated_to {
            argument = argument.donated_to(result);
        }
        Tensor::checked(self.0.argument(if bound { argument.bound() } else { argument }))
    }

    /// A tensor of rank 0, converted to `dtype` as any other would be.
    fn number(&self, dtype: &str, value: Operand) -> Result<Tensor> {
        let exact = match (value, dtype_named(dtype)?) {
            // The compiler looks at an exponent, and does not see through a conversion.
            (Operand::Float(number), DType::F32) => self.0.constant(&[number as f32], &[]),
            (Operand::Int(number), DType::F32) => self.0.constant(&[number as f32], &[]),
            (Operand::Float(number), _) => self.0.constant(&[number], &[]),
            (Operand::Int(number), _) => self.0.constant(&[number], &[]),
            (size, _) => self.0.full(DType::I64, (), size),
        };
        Tensor::checked(exact)?.convert(dtype)
    }

    fn locate(&self, file: &str, line: u32) {
        self.0.locate(file, line);
    }

    /// Fails each call in which the sizes differ. `{0}` and `{1}` in the message stand for them.
    fn require_equal(&self, left: Size, right: Size, message: String) -> Result<()> {
        Ok(self.0.require([left.into(), right.into()], Relation::Equal, message)?)
    }

    /// The same, if the left is the larger.
    fn require_at_most(&self, left: Size, right: Size, message: String) -> Result<()> {
        Ok(self.0.require([left.into(), right.into()], Relation::AtMost, message)?)
    }

    fn iota(&self, dtype: &str, shape: Vec<Size>, axis: i64) -> Result<Tensor> {
        Tensor::checked(self.0.iota(dtype_named(dtype)?, shape, axis))
    }

    /// A tensor for a kernel to fill.
    fn undefined(&self, dtype: &str, shape: Vec<Size>) -> Result<Tensor> {
        Tensor::checked(self.0.undefined(dtype_named(dtype)?, shape))
    }

    fn finish(&self, results: Vec<Py<Tensor>>) -> Result<Program> {
        Ok(Program(self.0.finish(results.iter().map(|result| &result.get().0))?))
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub struct Program(pub sateen::Program);

#[pymethods]
impl Program {
    /// What `restore` reads, in a process with the same build.
    fn save(&self) -> Option<Vec<u8>> {
        save_program(&self.0)
    }

    #[staticmethod]
    fn restore(py: Python<'_>, saved: &[u8]) -> Option<Self> {
        py.detach(|| restore_program(saved)).map(Self)
    }

    fn text(&self, py: Python<'_>) -> Result<String> {
        Ok(py.detach(|| COMPILER.emit(&self.0, "host", Emit::Source))?)
    }

    fn bundle(&self, py: Python<'_>, targets: Vec<String>) -> Result<Vec<u8>> {
        let targets: Vec<_> = targets.iter().map(String::as_str).collect();
        Ok(py.detach(|| COMPILER.bundle(&self.0, &targets))?.to_bytes())
    }
}
