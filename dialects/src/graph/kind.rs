//! A graph op as plain data, read from the IR or recorded by a front end.

use sateen_runtime::DType;

use super::{Pool, Sliding, TensorType};
use crate::ir::{Attr, Builder, Op, Scalar, Value};
use crate::keywords::{Binary, Combine, Predicate, Reduction, Unary};

/// Which op gives a tensor, with its attributes. Its operands are tensors and then sizes. Axes may be negative.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Kind {
    /// `data` is the elements as they lie in memory, or one element that stands for all.
    Constant {
        ty: TensorType,
        data: Vec<u8>,
    },
    /// One size, as a `tensor<i64>`.
    Scalar,
    Iota {
        ty: TensorType,
        axis: i64,
    },
    Unary(Unary),
    Binary(Binary),
    Compare(Predicate),
    Select,
    Convert(DType),
    Bitcast(DType),
    Broadcast {
        dims: Vec<Option<i64>>,
    },
    Reshape {
        dims: Vec<Option<i64>>,
    },
    Transpose {
        axes: Vec<i64>,
    },
    Slice {
        axis: i64,
        start: i64,
        stop: i64,
        step: i64,
    },
    Concat {
        axis: i64,
    },
    Gather {
        axis: i64,
    },
    GatherAlong {
        axis: i64,
    },
    /// Its tensors are the input, the indices and the values.
    Scatter {
        combine: Combine,
        axis: i64,
    },
    /// Its size is the bound. With `wraps`, a negative index counts from there.
    InRange {
        wraps: bool,
        message: String,
    },
    /// Its tensors are the input and the condition.
    Assert {
        message: String,
    },
    /// Its start is its second tensor if `by_tensor`, and else its first size. Its last size is the length.
    Narrow {
        axis: i64,
        by_tensor: bool,
    },
    /// Its start follows the input and the values: a tensor if `by_tensor`, and else a size.
    Update {
        axis: i64,
        by_tensor: bool,
    },
    /// Its second tensor is the value, and its sizes are the widths before and after.
    Pad {
        axis: i64,
    },
    Flip {
        axis: i64,
    },
    /// Its size is that of a window.
    Windows {
        axis: i64,
        step: i64,
        dilation: i64,
    },
    Scan {
        kind: Reduction,
        axis: i64,
    },
    /// It is transposed if it has sizes, which are the output's padding.
    Convolve {
        sliding: Sliding,
        groups: i64,
    },
    Pool(Pool),
    LogSoftmax {
        axis: i64,
    },
    Reduce {
        kind: Reduction,
        axes: Vec<i64>,
        keep_dims: bool,
    },
    Matmul,
    Softmax {
        axis: i64,
    },
    LayerNorm {
        epsilon: f64,
    },
    /// Its one size, if any, is the causal offset.
    Attention {
        scale: f64,
        causal: bool,
    },
    /// The softmax of scores, times values. With a size it is causal, and that is the offset.
    Attend {
        or_zeros: bool,
    },
}

/// An op's tensors and its sizes.
pub fn split_operands(op: Op) -> (Vec<Value>, Vec<Value>) {
    op.operands().into_iter().partition(|operand| operand.ty().container().is_some())
}

impl Kind {
    /// The op's name without its dialect.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Constant { .. } => "constant",
            Self::Scalar => "scalar",
            Self::Iota { .. } => "iota",
            Self::Unary(unary) => unary.word(),
            Self::Binary(binary) => binary.word(),
            Self::Compare(_) => "compare",
            Self::Select => "select",
            Self::Convert(_) => "convert",
            Self::Broadcast { .. } => "broadcast",
            Self::Reshape { .. } => "reshape",
            Self::Transpose { .. } => "transpose",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Gather { .. } => "gather",
            Self::GatherAlong { .. } => "gather_along",
            Self::Scatter { .. } => "scatter",
            Self::InRange { .. } => "in_range",
            Self::Assert { .. } => "assert",
            Self::Narrow { .. } => "narrow",
            Self::Update { .. } => "update",
            Self::Pad { .. } => "pad",
            Self::Flip { .. } => "flip",
            Self::Windows { .. } => "windows",
            Self::Scan { .. } => "scan",
            Self::Convolve { .. } => "convolve",
            Self::Pool(_) => "pool",
            Self::LogSoftmax { .. } => "log_softmax",
            Self::Bitcast(_) => "bitcast",
            Self::Reduce { .. } => "reduce",
            Self::Matmul => "matmul",
            Self::Softmax { .. } => "softmax",
            Self::LayerNorm { .. } => "layer_norm",
            Self::Attention { .. } => "attention",
            Self::Attend { .. } => "attend",
        }
    }

    /// Whether it only rearranges its operand.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Broadcast { .. } | Self::Reshape { .. } | Self::Transpose { .. } | Self::Slice { .. })
            || matches!(self, Self::Narrow { by_tensor: false, .. } | Self::Windows { .. })
    }

    /// The position among its tensors of the one that holds indices. Only a kernel can tell that those are in range.
    pub fn indices(&self) -> Option<usize> {
        match self {
            Self::Gather { .. } | Self::GatherAlong { .. } | Self::Scatter { .. } => Some(1),
            Self::InRange { .. } => Some(0),
            Self::Narrow { by_tensor: true, .. } => Some(1),
            Self::Update { by_tensor: true, .. } => Some(2),
            _ => None,
        }
    }

    /// Whether the elements of its operands can make a call fail.
    pub fn may_fault(&self) -> bool {
        self.indices().is_some() || matches!(self, Self::Assert { .. })
    }

    /// Whether its result is its first operand with some elements changed, and so can take over that one's memory.
    pub fn overwrites(&self) -> bool {
        matches!(self, Self::Update { .. } | Self::Scatter { .. })
    }

    /// Whether each element of the result comes from the same element of the broadcast operands.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Compare(_) | Self::Select)
            || matches!(self, Self::Convert(_) | Self::Bitcast(_))
    }

    /// Reads `op`, if it is one of these with a valid result type.
    pub fn read(op: Op) -> Option<Self> {
        let ty = || TensorType::read(op.result().ty()).ok();
        let axes = || op.attr("axes")?.as_ints();
        let is_tensor = |position| op.operand(position).ty().container().is_some();
        Some(match op.name().strip_prefix("graph.")? {
            "constant" => Self::Constant { ty: ty()?, data: op.attr("value")?.as_bytes()? },
            "scalar" => Self::Scalar,
            "iota" => Self::Iota { ty: ty()?, axis: op.int("axis")? },
            "compare" => Self::Compare(Predicate::of(op)),
            "select" => Self::Select,
            "convert" => Self::Convert(ty()?.dtype),
            "broadcast" => Self::Broadcast { dims: ty()?.dims },
            "reshape" => Self::Reshape { dims: ty()?.dims },
            "transpose" => Self::Transpose { axes: axes()? },
            "slice" => Self::Slice {
                axis: op.int("axis")?,
                start: op.int("start")?,
                stop: op.int("stop")?,
                step: op.int("step").unwrap_or(1),
            },
            "concat" => Self::Concat { axis: op.int("axis")? },
            "gather" => Self::Gather { axis: op.int("axis")? },
            "gather_along" => Self::GatherAlong { axis: op.int("axis")? },
            "scatter" => Self::Scatter { combine: Combine::of(op), axis: op.int("axis")? },
            "in_range" => Self::InRange { wraps: op.attr("wraps").is_some(), message: op.string("message")? },
            "assert" => Self::Assert { message: op.string("message")? },
            "narrow" => Self::Narrow { axis: op.int("axis")?, by_tensor: is_tensor(1) },
            "update" => Self::Update { axis: op.int("axis")?, by_tensor: is_tensor(2) },
            "pad" => Self::Pad { axis: op.int("axis")? },
            "flip" => Self::Flip { axis: op.int("axis")? },
            "windows" => Self::Windows { axis: op.int("axis")?, step: op.int("step")?, dilation: op.int("dilation")? },
            "scan" => Self::Scan { kind: Reduction::of(op), axis: op.int("axis")? },
            "convolve" => Self::Convolve { sliding: Sliding::read(op)?, groups: op.int("groups")? },
            "pool" => Self::Pool(Pool::read(op)?),
            "log_softmax" => Self::LogSoftmax { axis: op.int("axis")? },
            "bitcast" => Self::Bitcast(ty()?.dtype),
            "reduce" => {
                Self::Reduce { kind: Reduction::of(op), axes: axes()?, keep_dims: op.attr("keep_dims").is_some() }
            }
            "matmul" => Self::Matmul,
            "softmax" => Self::Softmax { axis: op.int("axis")? },
            "layer_norm" => Self::LayerNorm { epsilon: op.attr("epsilon")?.as_float()? },
            "attend" => Self::Attend { or_zeros: op.attr("or_zeros").is_some() },
            "attention" => {
                Self::Attention { scale: op.attr("scale")?.as_float()?, causal: op.attr("causal").is_some() }
            }
            name => Unary::from_word(name).map(Self::Unary).or(Binary::from_word(name).map(Self::Binary))?,
        })
    }

    /// Builds the op, with a result of type `ty`. Its operands must have passed [`infer`](super::infer).
    pub fn write(&self, b: Builder, tensors: &[Value], sizes: &[Value], ty: &TensorType) -> Value {
        let ty = ty.write(b);
        let int = |name, value: &i64| (name, Attr::i64(b.at, *value));
        let float = |name, value: &f64| (name, Attr::float(b.ty(Scalar::F64), *value));
        let mut attrs = match self {
            Self::Constant { data, .. } => {
                let count = ty.shape().iter().product::<i64>() as usize;
                let value = match &data[..] {
                    _ if count == 0 => Attr::elements(ty, &[]),
                    [flag] if ty.scalar() == Scalar::I1 => Some(Attr::int(ty, (*flag != 0).into())),
                    data => Attr::elements(ty, data),
                };
                vec![("value", value.expect("inference checked the length"))]
            }
            Self::Iota { axis, .. } | Self::Concat { axis } | Self::Gather { axis } | Self::Softmax { axis } => {
                vec![int("axis", axis)]
            }
            Self::GatherAlong { axis }
            | Self::Narrow { axis, .. }
            | Self::Update { axis, .. }
            | Self::Pad { axis }
            | Self::Flip { axis }
            | Self::LogSoftmax { axis } => vec![int("axis", axis)],
            Self::Scatter { combine, axis } => vec![combine.attr(b.at), int("axis", axis)],
            Self::InRange { message, .. } | Self::Assert { message } => vec![("message", Attr::string(b.at, message))],
            Self::Windows { axis, step, dilation } => {
                vec![int("axis", axis), int("step", step), int("dilation", dilation)]
            }
            Self::Scan { kind, axis } => vec![kind.attr(b.at), int("axis", axis)],
            Self::Convolve { sliding, groups } => [sliding.attrs(b.at), vec![int("groups", groups)]].concat(),
            Self::Pool(pool) => pool.attrs(b.at),
            Self::Compare(predicate) => vec![predicate.attr(b.at)],
            Self::Transpose { axes } => vec![("axes", Attr::ints(b.at, axes))],
            Self::Slice { axis, start, stop, .. } => vec![int("axis", axis), int("start", start), int("stop", stop)],
            Self::Reduce { kind, axes, .. } => vec![kind.attr(b.at), ("axes", Attr::ints(b.at, axes))],
            Self::LayerNorm { epsilon } => vec![float("epsilon", epsilon)],
            Self::Attention { scale, .. } => vec![float("scale", scale), b.segments(&[tensors.len(), sizes.len()])],
            _ => vec![],
        };
        attrs.extend(match self {
            Self::Slice { step: step @ 2.., .. } => Some(int("step", step)),
            Self::Reduce { keep_dims: true, .. } => Some(("keep_dims", Attr::unit(b.at))),
            Self::InRange { wraps: true, .. } => Some(("wraps", Attr::unit(b.at))),
            Self::Attend { or_zeros: true } => Some(("or_zeros", Attr::unit(b.at))),
            Self::Attention { causal: true, .. } => Some(("causal", Attr::unit(b.at))),
            _ => None,
        });
        b.value(&format!("graph.{}", self.name()), &[tensors, sizes].concat(), ty, &attrs)
    }
}
