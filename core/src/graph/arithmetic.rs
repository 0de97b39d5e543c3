//! Arithmetic on the sizes of a recording.

use serde::{Deserialize, Serialize};

/// Arithmetic on sizes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
}

impl Arithmetic {
    /// How Rust writes it.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Sub => "-",
            Self::Mul => "*",
            Self::Div => "/",
            Self::Rem => "%",
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    /// Like [`Arithmetic::apply`], with the reason.
    pub fn checked(self, x: i64, y: i64) -> Result<i64, String> {
        self.apply(x, y).ok_or_else(|| format!("{x} {} {y} is not a size", self.symbol()))
    }

    /// Its result, unless that overflows or it divides a negative number or by one that is not positive.
    pub fn apply(self, x: i64, y: i64) -> Option<i64> {
        match self {
            Self::Add => x.checked_add(y),
            Self::Sub => x.checked_sub(y),
            Self::Mul => x.checked_mul(y),
            Self::Div => (x >= 0 && y > 0).then(|| x / y),
            Self::Rem => (x >= 0 && y > 0).then(|| x % y),
            Self::Min => Some(x.min(y)),
            Self::Max => Some(x.max(y)),
        }
    }
}
