//! The steps of attention and of its gradients, under the names that they have in Rust.

use pyo3::prelude::*;
use sateen::Attended;

use crate::Result;
use crate::tensor::Tensor;

#[pyclass(frozen, module = "sateen._native")]
pub struct Attention(sateen::Attention);

fn both([first, second]: [sateen::Tensor; 2]) -> Result<(Tensor, Tensor)> {
    Ok((Tensor::checked(first)?, Tensor::checked(second)?))
}

#[pymethods]
impl Attention {
    #[new]
    fn new(scale: f64, mask: Option<&Tensor>, causal: bool, grouped: bool) -> Self {
        let mut options = sateen::Attention::scaled(scale);
        if let Some(mask) = mask {
            options = options.masked(&mask.0);
        }
        let options = if causal { options.causal() } else { options };
        Self(if grouped { options.grouped() } else { options })
    }

    fn dropout(&self, chance: f64, seed: &Tensor) -> Self {
        Self(self.0.clone().dropout(chance, &seed.0))
    }

    fn block_sparse(&self, live: &Tensor, size: [i64; 2]) -> Self {
        Self(self.0.clone().block_sparse(&live.0, size))
    }

    fn apply(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
        Tensor::checked(queries.0.attention(&keys.0, &values.0, self.0.clone()))
    }

    fn scores(&self, queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
        Tensor::checked(self.0.scores(&queries.0, &keys.0))
    }

    fn attend(&self, scores: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
        let Attended { result, max, sum } = self.0.attend(&scores.0, &values.0);
        Ok((Tensor::checked(result)?, Tensor::checked(max)?, Tensor::checked(sum)?))
    }

    fn attend_backward(
        &self,
        scores: &Tensor,
        values: &Tensor,
        attended: [Py<Tensor>; 3],
        of_result: &Tensor,
        of_log_sum: Option<&Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let [result, max, sum] = attended.map(|tensor| tensor.get().0.clone());
        let of_log_sum = of_log_sum.map(|tensor| &tensor.0);
        both(self.0.attend_backward(&scores.0, &values.0, &Attended { result, max, sum }, &of_result.0, of_log_sum))
    }

    fn scores_backward(&self, queries: &Tensor, keys: &Tensor, of_scores: &Tensor) -> Result<(Tensor, Tensor)> {
        both(self.0.scores_backward(&queries.0, &keys.0, &of_scores.0))
    }

    fn mask_backward(&self, of_scores: &Tensor) -> Result<Option<Tensor>> {
        self.0.mask_backward(&of_scores.0).map(Tensor::checked).transpose()
    }
}
