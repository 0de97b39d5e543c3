//! The ops that take a tensor of scores or weights, with a row for each query and a column for each key.

use super::{Dim, Inference, Kind, Result, Tensor};
use crate::element::DType;
use crate::keywords::{Domain, Reduction};

/// The longest side of a block, which keeps the arithmetic on positions far from overflow.
const MAX_BLOCK: i64 = 1 << 30;

impl Inference {
    /// The result of an `attend` or a `chained_matmul`.
    pub(super) fn over_scores(&mut self, kind: &Kind, tensors: &[&Tensor]) -> Result<Tensor> {
        let [scores, values, others @ ..] = tensors else {
            return Err(format!("takes 2 tensors or more, but got {}", tensors.len()));
        };
        Domain::Floats.check(values.dtype)?;
        if scores.dtype != values.dtype && (scores.dtype, values.dtype.bytes()) != (DType::F32, 2) {
            return Err(format!("cannot weigh {} by scores of {}", values.dtype, scores.dtype));
        }
        let mut weights = scores.dims.clone();
        if let (Kind::ChainedMatmul { transposed: true, .. }, [.., queries, keys]) = (kind, &mut weights[..]) {
            std::mem::swap(queries, keys);
        }
        let mut dims = self.matmul(&weights, &values.dims)?;
        if let Some(flags) = others.iter().find(|flags| flags.dtype != DType::Bool) {
            return Err(format!("needs flags of i1, but got {}", flags.dtype));
        }
        let keep = match (kind.block_size(), others) {
            (None, keep) => keep,
            (Some(block_size), [keep @ .., live]) => self.live_blocks(scores, live, block_size).map(|()| keep)?,
            (Some(_), []) => return Err("needs a flag for each block".into()),
        };
        match (kind, keep) {
            (_, []) => {}
            (Kind::Attend { .. }, [keep]) => self.expand(&keep.dims, &scores.dims)?,
            _ => return Err(format!("cannot take {} tensors", tensors.len())),
        }
        let is_half = scores.dtype.bytes() == 2;
        let dtype = match kind {
            Kind::Attend { giving: None, .. } => values.dtype,
            Kind::Attend { giving: Some(Reduction::Max | Reduction::Sum), .. } => {
                let width = std::mem::replace(dims.last_mut().expect("a product has axes"), Dim::fixed(1));
                self.require(&1.into(), false, &width.size, "gives no statistic for values of size {1}")?;
                if is_half { DType::F32 } else { scores.dtype }
            }
            Kind::Attend { giving: Some(other), .. } => return Err(format!("gives max or sum, not {}", other.word())),
            _ if is_half => return Err(format!("needs weights of f32 or f64, but got {}", scores.dtype)),
            _ => scores.dtype,
        };
        Ok(Tensor { dtype, dims })
    }

    /// Requires `live` to have a flag for each block of the scores.
    fn live_blocks(&mut self, scores: &Tensor, live: &Tensor, block_size: &[i64]) -> Result<()> {
        if block_size.len() != 2 || block_size.iter().any(|side| !(1..=MAX_BLOCK).contains(side)) {
            return Err(format!("needs blocks with two sides from 1 to 2^30, but got {block_size:?}"));
        }
        let Some(batch) = live.dims.len().checked_sub(2) else {
            return Err(format!("needs blocks of at least 2 axes, but got {}", live.dims.len()));
        };
        let (outer, sides) = scores.dims.split_at(scores.dims.len() - 2);
        for ((dim, blocks), &side) in sides.iter().zip(&live.dims[batch..]).zip(block_size) {
            let needed = dim.size.div_ceil(&side.into());
            self.require(&needed, false, &blocks.size, "needs {0} blocks along an axis, but got {1}")?;
        }
        self.expand(&live.dims[..batch], outer)
    }
}
