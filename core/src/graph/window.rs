//! The attributes of the ops that slide a window over a tensor.

use serde::{Deserialize, Serialize};

use crate::keywords::Reduction;

/// How a window moves. Each list has an entry for each axis, or one for all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Sliding {
    pub stride: Vec<i64>,
    pub padding: Vec<i64>,
    pub dilation: Vec<i64>,
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Slide {
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

/// The attributes of `graph.pool`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// `max`, `argmax`, `sum` or `mean`.
    pub kind: Reduction,
    /// The window's size along each of the last axes.
    pub size: Vec<i64>,
    /// How the window moves.
    pub sliding: Sliding,
    /// Whether a last window may reach past the padding.
    pub ceil: bool,
    /// Whether a mean leaves the padding out of its count.
    pub skip_padding: bool,
}

impl Sliding {
    /// Each list with its name.
    pub fn lists(&self) -> [(&'static str, &[i64]); 3] {
        [("stride", &self.stride), ("padding", &self.padding), ("dilation", &self.dilation)]
    }

    /// The entries for one of the window's axes.
    pub fn along(&self, axis: usize) -> Slide {
        let [stride, padding, dilation] = self.lists().map(|(_, list)| list[axis.min(list.len() - 1)]);
        Slide { stride, padding, dilation }
    }

    pub(super) fn check(&self, axes: usize) -> Result<(), String> {
        for ((name, list), least) in self.lists().into_iter().zip([1, 0, 1]) {
            if ![1, axes].contains(&list.len()) {
                return Err(format!("needs one {name}, or one for each of {axes} axes, but got {list:?}"));
            }
            if list.iter().any(|entry| !(least..1 << 31).contains(entry)) {
                return Err(format!("needs a {name} from {least} to 2^31 - 1, but got {list:?}"));
            }
        }
        Ok(())
    }
}

impl Pool {
    /// How far a window may reach past the padding: less than a stride, and it must start before the input ends.
    pub fn overhang(&self, axis: usize) -> i64 {
        let Slide { stride, padding, dilation } = self.sliding.along(axis);
        if self.ceil { (stride - 1).min((self.size[axis] - 1) * dilation - padding) } else { 0 }
    }
}
