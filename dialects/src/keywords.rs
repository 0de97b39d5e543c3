//! The keywords in ops' syntax. An enum that is stored in an attribute lists its cases in the order of `td/base.td`.

use crate::graph::Domain;
use crate::ir::{Attr, Location, Op};

macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($case:ident = $word:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    ($(#[$doc:meta])* $name:ident in $attr:literal { $($cases:tt)* }) => {
        keywords!($(#[$doc])* $name { $($cases)* });

        impl $name {
            /// The case that `op` holds.
            pub fn of(op: Op) -> Self {
                Self::ALL[op.int($attr).expect("the op was verified") as usize]
            }

            /// The attribute that holds this case.
            pub fn attr(self, near: Location) -> (&'static str, Attr) {
                ($attr, Attr::i64(near, self as i64))
            }
        }
    };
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
    Predicate in "predicate" { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", Gt = "gt", Ge = "ge" }
);

keywords!(
    /// What `graph.reduce` computes. `first` is the element whose reduced coordinates are all 0, or 0 over nothing.
    Reduction in "kind" {
        Sum = "sum", Prod = "prod", Mean = "mean", Max = "max", Min = "min", Any = "any", All = "all",
        Argmax = "argmax", Argmin = "argmin", First = "first",
    }
);

keywords!(
    /// How `graph.fold` and `tile.reduce` combine signless values.
    Combiner in "kind" {
        Sum = "sum", Prod = "prod", Max = "max", Min = "min", UnsignedMax = "umax", UnsignedMin = "umin",
        First = "first",
    }
);

keywords!(
    /// What `graph.scatter` does with an element and a value that is sent to it.
    Combine in "kind" { Set = "set", Add = "add", Mul = "mul", Max = "max", Min = "min" }
);

keywords!(
    /// What `tile.atomic` does to memory.
    Update in "kind" {
        Add = "add", Min = "min", Max = "max", And = "and", Or = "or", Xor = "xor", Swap = "swap",
        CompareSwap = "compare_swap",
    }
);

keywords!(
    /// What `plan.measure` reads of an argument.
    Measure in "what" { Dim = "dim", Stride = "stride", Misalignment = "misalignment" }
);
