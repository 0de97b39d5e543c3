//! What a function's code asks of a trace, and the script of one run: each request with its answer.
//!
//! The code learns nothing from a trace but these answers. They depend on the arguments only through the guards, and
//! not at all on the value of a number or on which tensor was captured. So a script serves every call that meets its
//! guards and makes the same requests.

use std::sync::Arc;

use sateen_dialects::graph::Kind;
use sateen_dialects::size::Size;

use super::Form;
use crate::graph::{Arithmetic, Site};
use crate::kernel::KernelLaunch;
use crate::tensor::Stored;
use crate::{DType, Device, Dim, Number, Tensor};

/// What a request asks for.
#[derive(Clone, PartialEq)]
pub(crate) enum Action {
    Op(Kind),
    /// The request's number, as a tensor of this type.
    Number(DType),
    /// The scalar among the arguments' leaves with this position, as a tensor of this type.
    Scalar(usize, DType),
    /// The request's number, as a random seed.
    Seed,
    Kernel(Box<KernelLaunch>),
    /// Arithmetic on two sizes.
    Combine(Arithmetic),
    /// The value of a size.
    Specialize,
    /// The size itself if it lies within these bounds, and else its value.
    Confine(i64, i64),
    /// The end of the code, which returns the request's tensors.
    Return,
}

impl Action {
    pub(super) fn has_number(&self) -> bool {
        matches!(self, Self::Number(_) | Self::Scalar(..) | Self::Seed)
    }
}

pub(crate) struct Request<'a> {
    pub action: &'a Action,
    pub tensors: &'a [&'a Tensor],
    pub sizes: &'a [Dim],
    /// The device of an op or a number.
    pub device: Option<&'a Device>,
    pub number: Option<Number>,
    pub site: Site,
}

impl<'a> Request<'a> {
    /// One with no operands.
    #[inline]
    pub fn new(action: &'a Action, site: Site) -> Self {
        Self { action, tensors: &[], sizes: &[], device: None, number: None, site }
    }

    /// The last of a run. Its site is the same for all, since a function may be called from anywhere.
    #[inline]
    pub(super) fn returning(tensors: &'a [&'a Tensor]) -> Self {
        Self { tensors, ..Self::new(&Action::Return, Site::caller()) }
    }
}

/// The tensors `T` or the size `S` that a request gets.
#[derive(PartialEq)]
pub(super) enum Answer<T = Tensor, S = Dim> {
    Tensor(T),
    Tensors(Vec<T>),
    Size(S),
}

/// A tensor that a request names.
#[derive(PartialEq)]
pub(super) enum Use {
    /// The tensor with this position among the stand-ins and then the answers.
    Value(usize),
    /// The next captured tensor, which must be like this.
    Capture(Box<Layout>),
    /// The captured tensor with this position, once more.
    Captured(usize),
}

/// All that a graph assumes of a captured tensor.
#[derive(PartialEq)]
pub(super) struct Layout {
    dtype: DType,
    device: Device,
    shape: Vec<usize>,
    /// Without them it is contiguous.
    strides: Option<Vec<usize>>,
}

impl Layout {
    pub fn of(Stored { array, device, .. }: &Stored) -> Self {
        let strides = (!array.is_contiguous()).then(|| array.strides().into());
        Self { dtype: array.dtype(), device: device.clone(), shape: array.shape().into(), strides }
    }

    #[inline]
    pub fn fits(&self, Stored { array, device, .. }: &Stored) -> bool {
        array.dtype() == self.dtype
            && *device == self.device
            && array.shape().iter().eq(&self.shape)
            && self.strides.as_ref().map_or(array.is_contiguous(), |strides| array.strides() == strides)
    }
}

/// A request and its answer, without what may differ from call to call.
#[derive(PartialEq)]
pub(super) struct Step {
    pub action: Action,
    pub tensors: Vec<Use>,
    pub sizes: Vec<Size>,
    pub device: Option<Device>,
    pub site: Site,
    pub answer: Answer<Arc<Form>, Size>,
}

/// What stands in for a leaf of the arguments.
pub(super) enum Parameter {
    Tensor(Arc<Form>),
    Scalar,
    Size(Size),
    /// The code gets the value itself.
    Plain,
}

/// A run with no break and no mistake. When it is whole, its last step is an [`Action::Return`].
pub(in crate::jit) struct Script {
    pub(super) parameters: Vec<Parameter>,
    /// A script shares the steps that it has in common with the one that it departed from.
    pub(super) steps: Vec<Arc<Step>>,
    /// How many captured tensors the steps use.
    pub(super) captures: usize,
}

impl Script {
    /// Whether the first `count` steps of the two are the same.
    pub(super) fn starts_like(&self, other: &Self, count: usize) -> bool {
        let (Some(own), Some(others)) = (self.steps.get(..count), other.steps.get(..count)) else { return false };
        own.iter().zip(others).all(|(own, other)| Arc::ptr_eq(own, other) || own == other)
    }
}

impl PartialEq for Script {
    fn eq(&self, other: &Self) -> bool {
        self.steps.len() == other.steps.len() && self.starts_like(other, self.steps.len())
    }
}
