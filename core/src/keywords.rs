//! The keywords in ops' syntax. An enum that is stored in an attribute lists its cases in the order of `dialects/td/base.td`.

use serde::{Deserialize, Serialize};

use crate::element::DType;

macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($case:ident = $word:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name {
            $(#[doc = concat!("`", $word, "`")] $case),*
        }

        impl $name {
            /// Every case.
            pub const ALL: &[Self] = &[$(Self::$case),*];

            /// Its spelling.
            pub fn word(self) -> &'static str {
                match self { $(Self::$case => $word),* }
            }

            /// The case spelled `word`.
            pub fn from_word(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|case| case.word() == word)
            }
        }
    };
}

/// The element types that an op takes.
#[derive(Clone, Copy)]
pub(crate) enum Domain {
    Any,
    Numbers,
    Integers,
    Floats,
    /// Integers and booleans.
    Bits,
    I64,
}

impl Domain {
    pub(crate) fn check(self, dtype: DType) -> Result<(), String> {
        match self {
            Self::Numbers if dtype == DType::Bool => Err("needs numbers, but got i1".into()),
            Self::Integers if dtype.is_float() || dtype == DType::Bool => {
                Err(format!("needs integers, but got {dtype}"))
            }
            Self::Floats if !dtype.is_float() => Err(format!("needs floats, but got {dtype}")),
            Self::Bits if dtype.is_float() => Err(format!("needs integers or booleans, but got {dtype}")),
            Self::I64 if dtype != DType::I64 => Err(format!("needs i64, but got {dtype}")),
            _ => Ok(()),
        }
    }
}

#[derive(PartialEq)]
enum Cost {
    Cheap,
    Costly,
}

macro_rules! elementwise {
    ($($name:ident {
        $(#[doc = $doc:literal] $case:ident = $word:literal, $domain:ident, $cost:ident $(, fn $method:ident)?;)*
    })*) => {$(
        keywords!(
            /// The graph's elementwise ops with this many operands, from [`elementwise_ops`](crate::elementwise_ops).
            $name { $($case = $word),* }
        );

        impl $name {
            pub(crate) fn domain(self) -> Domain {
                match self { $(Self::$case => Domain::$domain),* }
            }

            /// Whether it takes many instructions.
            pub fn is_costly(self) -> bool {
                Cost::Costly == match self { $(Self::$case => Cost::$cost),* }
            }
        }
    )*};
}

crate::elementwise_ops!(elementwise);

keywords!(
    /// What `graph.compare` and `plan.check` test.
    Predicate { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", Gt = "gt", Ge = "ge" }
);

keywords!(
    /// What `graph.reduce` computes. `first` is the element whose reduced coordinates are all 0, or 0 over nothing.
    Reduction {
        Sum = "sum", Prod = "prod", Mean = "mean", Max = "max", Min = "min", Any = "any", All = "all",
        Argmax = "argmax", Argmin = "argmin", First = "first",
    }
);

keywords!(
    /// How `fusion.reduce` and `tile.reduce` combine signless values.
    Combiner {
        Sum = "sum", Prod = "prod", Max = "max", Min = "min", UnsignedMax = "umax", UnsignedMin = "umin",
        First = "first",
    }
);

keywords!(
    /// What `graph.scatter` does with an element and a value that is sent to it.
    Combine { Set = "set", Add = "add", Mul = "mul", Max = "max", Min = "min" }
);

keywords!(
    /// What `thread.atomic` does to memory.
    Update {
        Add = "add", Min = "min", Max = "max", And = "and", Or = "or", Xor = "xor", Swap = "swap",
        CompareSwap = "compare_swap",
    }
);

keywords!(
    /// What `plan.measure` reads of an argument.
    Measure { Dim = "dim", Stride = "stride", Misalignment = "misalignment" }
);
