//! The keywords in ops' syntax. Each enum lists its cases in the order of `td/base.td`, which is how they are stored.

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

keywords!(
    /// The graph's elementwise ops of one operand.
    Unary {
        Neg = "neg", Abs = "abs", Floor = "floor", Ceil = "ceil", Round = "round", Not = "not", Exp = "exp",
        Log = "log", Sqrt = "sqrt", Rsqrt = "rsqrt", Sin = "sin", Cos = "cos", Tanh = "tanh", Erf = "erf",
        Trunc = "trunc", Exp2 = "exp2", Expm1 = "expm1", Log2 = "log2", Log10 = "log10", Log1p = "log1p", Tan = "tan",
        Asin = "asin", Acos = "acos", Atan = "atan", Sinh = "sinh", Cosh = "cosh", Asinh = "asinh", Acosh = "acosh",
        Atanh = "atanh", Erfc = "erfc",
    }
);

keywords!(
    /// The graph's elementwise ops of two operands.
    Binary {
        Add = "add", Sub = "sub", Mul = "mul", Div = "div", Rem = "rem", Pow = "pow", Max = "max", Min = "min",
        And = "and", Or = "or", Xor = "xor", Shl = "shl", Shr = "shr", Atan2 = "atan2", Copysign = "copysign",
        Philox = "philox",
    }
);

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
