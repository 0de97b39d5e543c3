//! The table of the elementwise ops of one and of two operands.
//!
//! From it come their TableGen definitions (`dialects/build`), the enums `Unary` and `Binary`, their type checks and `Tensor`'s
//! methods. An op's code is in `passes/src/graph/scalar.rs`, and what checks that code in `reference/src/element.rs`.

/// Calls the macro `$with` on the table. A row is a summary of one line, and `Case = "word", Domain, Cost, fn method;`.
///
/// - The word names the op in graph text.
/// - The domain is the element types that it takes: `Any`, `Numbers`, `Floats`, `Integers`, `Bits` or `I64`.
/// - A `Cheap` op is an instruction or two, so `fuse` may compute it again for each user. Any other is `Costly`.
/// - The method is `Tensor`'s. An op that has one of Rust's operators has none.
#[macro_export]
macro_rules! elementwise_ops {
    ($with:ident) => {
        $with! {
            Unary {
                /// Negation.
                Neg = "neg", Numbers, Cheap;
                /// The absolute value.
                Abs = "abs", Any, Cheap, fn abs;
                /// Rounds down.
                Floor = "floor", Any, Cheap, fn floor;
                /// Rounds up.
                Ceil = "ceil", Any, Cheap, fn ceil;
                /// Rounds to the nearest integer, half to even.
                Round = "round", Any, Cheap, fn round;
                /// The bitwise complement of an integer or a boolean.
                Not = "not", Bits, Cheap;
                /// e to the power of a float.
                Exp = "exp", Floats, Costly, fn exp;
                /// The natural logarithm of a float.
                Log = "log", Floats, Costly, fn log;
                /// The square root of a float.
                Sqrt = "sqrt", Floats, Costly, fn sqrt;
                /// One over the square root of a float.
                Rsqrt = "rsqrt", Floats, Costly, fn rsqrt;
                /// The sine of a float.
                Sin = "sin", Floats, Costly, fn sin;
                /// The cosine of a float.
                Cos = "cos", Floats, Costly, fn cos;
                /// The hyperbolic tangent of a float.
                Tanh = "tanh", Floats, Costly, fn tanh;
                /// The error function of a float.
                Erf = "erf", Floats, Costly, fn erf;
                /// Rounds toward zero.
                Trunc = "trunc", Any, Cheap, fn trunc;
                /// 2 to the power of a float.
                Exp2 = "exp2", Floats, Costly, fn exp2;
                /// `exp(x) - 1`, accurate near 0.
                Expm1 = "expm1", Floats, Costly, fn expm1;
                /// The base-2 logarithm of a float.
                Log2 = "log2", Floats, Costly, fn log2;
                /// The base-10 logarithm of a float.
                Log10 = "log10", Floats, Costly, fn log10;
                /// `log(1 + x)`, accurate near 0.
                Log1p = "log1p", Floats, Costly, fn log1p;
                /// The tangent of a float.
                Tan = "tan", Floats, Costly, fn tan;
                /// The inverse sine of a float.
                Asin = "asin", Floats, Costly, fn asin;
                /// The inverse cosine of a float.
                Acos = "acos", Floats, Costly, fn acos;
                /// The inverse tangent of a float.
                Atan = "atan", Floats, Costly, fn atan;
                /// The hyperbolic sine of a float.
                Sinh = "sinh", Floats, Costly, fn sinh;
                /// The hyperbolic cosine of a float.
                Cosh = "cosh", Floats, Costly, fn cosh;
                /// The inverse hyperbolic sine of a float.
                Asinh = "asinh", Floats, Costly, fn asinh;
                /// The inverse hyperbolic cosine of a float.
                Acosh = "acosh", Floats, Costly, fn acosh;
                /// The inverse hyperbolic tangent of a float.
                Atanh = "atanh", Floats, Costly, fn atanh;
                /// `1 - erf(x)`, accurate far from 0.
                Erfc = "erfc", Floats, Costly, fn erfc;
                /// The logarithm of the magnitude of the gamma function of a float.
                Lgamma = "lgamma", Floats, Costly, fn lgamma;
                /// The derivative of `lgamma`.
                Digamma = "digamma", Floats, Costly, fn digamma;
            }
            Binary {
                /// The sum; `or` on booleans.
                Add = "add", Any, Cheap;
                /// The difference.
                Sub = "sub", Numbers, Cheap;
                /// The product; `and` on booleans.
                Mul = "mul", Any, Cheap;
                /// The quotient; integers truncate, and give 0 when divided by 0.
                Div = "div", Numbers, Costly;
                /// The remainder with the sign of the dividend, as C's `%` and `fmod`.
                Rem = "rem", Numbers, Costly;
                /// The first operand to the power of the second, with C's special values.
                Pow = "pow", Numbers, Costly, fn pow;
                /// The larger operand, or NaN if either is.
                Max = "max", Any, Cheap, fn maximum;
                /// The smaller operand, or NaN if either is.
                Min = "min", Any, Cheap, fn minimum;
                /// Bitwise and.
                And = "and", Bits, Cheap;
                /// Bitwise or.
                Or = "or", Bits, Cheap;
                /// Bitwise exclusive or.
                Xor = "xor", Bits, Cheap;
                /// Shifts an integer left; a count outside its width gives 0.
                Shl = "shl", Integers, Cheap;
                /// Shifts an integer right, keeping its sign; a count outside its width leaves only that.
                Shr = "shr", Integers, Cheap;
                /// The angle of the point whose `y` and `x` are the operands, from -π to π, with C's special values.
                Atan2 = "atan2", Floats, Costly, fn atan2;
                /// The magnitude of a float with the sign of another.
                Copysign = "copysign", Floats, Cheap, fn copysign;
                /// 64 random bits from a key and a counter, all `i64`: the first two words of Philox4x32-10.
                Philox = "philox", I64, Costly, fn philox;
            }
        }
    };
}
