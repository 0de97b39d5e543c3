//! Chooses layouts for a graph with convolutions: what follows one stays in its order, with the channels last.
//!
//! Such a value is a transpose of its *twin*. Each op that can works on the twins of its operands, and so has a twin
//! itself. The transpose is carried out only for other users, and a convolution's kernel can take in its consumers.

use sateen_core::graph::Kind;
use sateen_core::size::Size;
use sateen_dialects::graph::split_operands;
use sateen_dialects::ir::{Op, Result, Value};

use super::rewriter::{Rewriter, Twin};

impl Twin {
    /// Where an axis of the original, which has this rank, lies in the twin.
    fn place(self, axis: i64, rank: usize) -> i64 {
        let axis = axis.rem_euclid(rank as i64) as usize;
        (if axis == self.axis { rank - 1 } else { axis - usize::from(axis > self.axis) }) as i64
    }
}

/// Writes an op that has no twins among its operands, and simplifies it.
pub type Write = fn(&mut Rewriter, Kind, &[Value], &[Size]) -> Result<Value>;

impl Rewriter {
    pub fn twin(&self, x: Value) -> Option<Twin> {
        self.twins.get(&x).copied()
    }

    /// `x` with `axis` last, once leading axes have brought it to `rank`.
    pub fn channels_last(&mut self, x: Value, rank: usize, axis: usize) -> Result<Value> {
        let shape = self.shapes.shape(x);
        match self.twin(x) {
            Some(twin) if shape.len() == rank && twin.axis == axis => Ok(twin.value),
            _ if shape.is_empty() => Ok(x),
            _ => {
                let ones = vec![Size::from(1); rank - shape.len()];
                let x = if ones.is_empty() { x } else { self.reshape(x, &[ones, shape].concat())? };
                self.transpose(x, (0..rank).filter(|&other| other != axis).chain([axis]))
            }
        }
    }

    /// The value of the type of `model` that has this twin.
    pub fn channels_first(&mut self, twin: Twin, model: Value) -> Result<Value> {
        let rank = self.shapes.tensor(twin.value).dims.len();
        let twin = Twin { value: self.convert(twin.value, self.dtype(model))?, ..twin };
        if twin.axis + 1 >= rank {
            return Ok(twin.value);
        }
        let value = self.transpose(twin.value, (0..twin.axis).chain([rank - 1]).chain(twin.axis..rank - 1))?;
        let value = self.like(value, model)?;
        self.twins.insert(value, twin);
        Ok(value)
    }

    /// Gives an argument a twin if its strides put its axis 1 last.
    pub fn note_argument(&mut self, argument: Value) -> Result {
        let is_last = |strides: &[Size]| strides.len() > 2 && strides[1].is(1) && !strides[strides.len() - 1].is(1);
        if self.shapes.strides(argument).is_some_and(is_last) {
            let value = self.channels_last(argument, self.shapes.tensor(argument).dims.len(), 1)?;
            self.twins.insert(argument, Twin { value, axis: 1 });
        }
        Ok(())
    }

    /// Gives the result of a transpose a twin if it moves the last axis to 1.
    pub fn note_transpose(&mut self, result: Value, input: Value, axes: &[i64]) {
        let rank = axes.len() as i64;
        let moved = [0, rank - 1].into_iter().chain(1..rank - 1);
        if rank > 2 && axes.iter().map(|axis| axis.rem_euclid(rank)).eq(moved) {
            self.twins.entry(result).or_insert(Twin { value: input, axis: 1 });
        }
    }
}

/// The operand whose layout an op takes: the first with a twin that is not broadcast, or any if all of them are.
fn leader(graph: &Rewriter, op: Op, kind: &Kind, tensors: &[Value]) -> Option<Twin> {
    let shape = graph.shapes.shape(op.result());
    let is_whole = |operand: &Value| graph.shapes.shape(*operand) == shape;
    let candidates: Vec<_> = match kind {
        _ if kind.is_elementwise() && tensors.iter().any(is_whole) => tensors.iter().filter(|x| is_whole(x)).collect(),
        _ if kind.is_elementwise() => {
            tensors.iter().filter(|&&operand| graph.shapes.tensor(operand).dims.len() == shape.len()).collect()
        }
        Kind::Concat { .. } | Kind::Scatter { .. } => tensors.iter().collect(),
        _ => tensors.iter().take(1).collect(),
    };
    candidates.into_iter().find_map(|&operand| graph.twin(operand))
}

/// `op` on the twins of its operands, if it can follow one.
pub fn follow(graph: &mut Rewriter, op: Op, kind: &Kind, write: Write) -> Result<Option<Value>> {
    let (tensors, sizes) = split_operands(op);
    let Some(twin) = leader(graph, op, kind, &tensors) else { return Ok(None) };
    let sizes: Vec<_> = sizes.into_iter().map(|size| graph.shapes.size(size)).collect();
    let rank = graph.shapes.tensor(twin.value).dims.len();
    let place = |axis: &i64| twin.place(*axis, rank);
    let moved = match kind {
        _ if kind.is_elementwise() => kind.clone(),
        Kind::Concat { axis } => Kind::Concat { axis: place(axis) },
        Kind::Pad { axis } => Kind::Pad { axis: place(axis) },
        Kind::Flip { axis } => Kind::Flip { axis: place(axis) },
        Kind::GatherAlong { axis } => Kind::GatherAlong { axis: place(axis) },
        &Kind::Narrow { ref axis, by_tensor } => Kind::Narrow { axis: place(axis), by_tensor },
        &Kind::Scatter { ref axis, combine } => Kind::Scatter { axis: place(axis), combine },
        &Kind::Slice { ref axis, start, stop, step } => Kind::Slice { axis: place(axis), start, stop, step },
        _ => {
            let twin = reshaping(graph, op, kind, twin, &sizes, write)?;
            return twin.map(|twin| graph.channels_first(twin, op.result())).transpose();
        }
    };
    let operands = tensors.into_iter().map(|operand| graph.channels_last(operand, rank, twin.axis));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let value = write(graph, moved, &operands, &sizes)?;
    graph.channels_first(Twin { value, ..twin }, op.result()).map(Some)
}

/// The twin of an op that adds, removes or moves axes, if it leaves the channels alone.
fn reshaping(
    graph: &mut Rewriter,
    op: Op,
    kind: &Kind,
    twin: Twin,
    sizes: &[Size],
    write: Write,
) -> Result<Option<Twin>> {
    let tensors = split_operands(op).0;
    let input = graph.shapes.shape(tensors[0]);
    let mut shape = graph.shapes.shape(op.result());
    let rank = input.len();
    let last = rank as i64 - 1;
    let place = |axis: &i64| twin.place(*axis, rank);
    let is_before = |axis: &i64| place(axis) < twin.axis as i64;
    let (value, axis) = match kind {
        Kind::Transpose { axes } => {
            let others = axes.iter().map(place).filter(|&axis| axis != last);
            let order: Vec<_> = others.chain([last]).map(|axis| axis as usize).collect();
            let value = if order.is_sorted() { twin.value } else { graph.transpose(twin.value, order)? };
            (value, axes.iter().position(|axis| place(axis) == last).expect("a transpose has every axis"))
        }
        Kind::Broadcast { .. } if shape.len() == rank && input[twin.axis + 1..].iter().any(|size| !size.is(1)) => {
            shape[twin.axis..].rotate_left(1);
            (graph.broadcast(twin.value, &shape)?, twin.axis)
        }
        Kind::Reshape { .. } => {
            let before = |shape: &[Size], axis: usize| shape[..axis].iter().product::<Size>();
            let is_same =
                |&axis: &usize| shape[axis] == input[twin.axis] && before(&shape, axis) == before(&input, twin.axis);
            let Some(axis) = (0..shape.len()).find(is_same) else { return Ok(None) };
            shape[axis..].rotate_left(1);
            (graph.reshape(twin.value, &shape)?, axis)
        }
        &Kind::Reduce { kind, ref axes, keep_dims } => {
            let moved = Kind::Reduce { kind, axes: axes.iter().map(place).collect(), keep_dims };
            let value = write(graph, moved, &[twin.value], &[])?;
            match keep_dims {
                true => (value, twin.axis),
                // Without the channels, the other axes are in their order.
                false if axes.iter().any(|axis| place(axis) == last) => (value, shape.len()),
                false => (value, twin.axis - axes.iter().filter(|axis| is_before(axis)).count()),
            }
        }
        Kind::Gather { axis } if place(axis) != last => {
            let value = write(graph, Kind::Gather { axis: place(axis) }, &[twin.value, tensors[1]], &[])?;
            (value, if is_before(axis) { twin.axis + shape.len() - rank } else { twin.axis })
        }
        Kind::Fold { axis, sliding } if !is_before(axis) && place(axis) != last && twin.axis < shape.len() => {
            let taps = shape.len() - 1..rank - 1;
            let windows = graph.transpose(twin.value, (0..taps.start).chain([rank - 1]).chain(taps))?;
            (write(graph, Kind::Fold { axis: place(axis), sliding: sliding.clone() }, &[windows], sizes)?, twin.axis)
        }
        _ => return Ok(None),
    };
    Ok(Some(Twin { value, axis }))
}
