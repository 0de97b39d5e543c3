include "base.td"

def Fusion_Dialect : Dialect {
  let name = "fusion";
  let cppNamespace = "::sateen::fusion";
  let summary = "The scalar code inside a `graph.fusion`, with `arith` and `math`";
}

class FusionOp<string mnemonic, list<Trait> traits = []>
    : SateenOp<Fusion_Dialect, mnemonic, traits # [HasParent<"::sateen::graph::FusionOp">]>;

def Fusion_ReadOp : FusionOp<"read", [Pure]> {
  let summary = "The element at an offset, or 0 where the mask is false";
  let arguments = (ins AnyShaped:$source, Index:$offset, Optional<I1>:$mask);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$source `[` $offset `]` (`mask` $mask^)? attr-dict `:` type($source) `->` type($result)";
}

def Fusion_ReduceOp : FusionOp<"reduce", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Combines a value over all the reduced axes";
  let arguments = (ins Combiner:$kind, AnyType:$input);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
}

def Fusion_ScanOp : FusionOp<"scan", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "In a fusion that yields `ordered`: combines a value over the reduced axes, up to this point";
  let arguments = (ins Combiner:$kind, AnyType:$input);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
}

def Fusion_ProductOp : FusionOp<"product", [Pure]> {
  let summary = "A term of a matmul, which a sum adds up: `lhs * rhs`, each widened to the result's type";
  let description = [{ Both may first be rounded to the type `precision`. }];
  let arguments = (ins AnyTypeOf<[AnySignlessInteger, AnyFloat]>:$lhs, AnyTypeOf<[AnySignlessInteger, AnyFloat]>:$rhs,
                       OptionalAttr<TypeAttr>:$precision);
  let results = (outs AnyTypeOf<[AnySignlessInteger, AnyFloat]>:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)";
}

def Fusion_DotOp : FusionOp<"dot", [Pure]> {
  let summary = "In an attention or a chain: the sum of the products over axis 0, or over its first `length` points";
  let arguments = (ins AnyFloat:$query, AnyFloat:$key, Optional<Index>:$length, OptionalAttr<TypeAttr>:$precision);
  let results = (outs AnyFloat:$result);
  let assemblyFormat = [{
    $query `,` $key (`length` $length^)? attr-dict `:` type($query) `,` type($key) `->` type($result)
  }];
}

def Fusion_OnlineSoftmaxOp : FusionOp<"online_softmax",
    [Pure, AttrSizedOperandSegments, AllTypesMatch<["score", "max", "sum", "weighted"]>]> {
  let summary = "In an attention: the largest score of the visible keys, and the sums of `exp(score - max)` and of that times the value";
  let description = [{
    The last sum leaves out the keys for which `keep` is false. A key is not visible where `live` is false, which is the
    same all over each block. `block_size` has a block's size along each of the fusion's axes.
  }];
  let arguments = (ins AnyFloat:$score, AnyFloat:$value, Optional<Index>:$visible, Optional<I1>:$keep, Optional<I1>:$live,
                       OptionalAttr<TypeAttr>:$precision, OptionalAttr<DenseI64ArrayAttr>:$block_size);
  let results = (outs AnyFloat:$max, AnyFloat:$sum, AnyFloat:$weighted);
  let assemblyFormat = [{
    $score `,` $value (`visible` $visible^)? (`keep` $keep^)? (`live` $live^)? attr-dict
    `:` type($value) `->` type($weighted)
  }];
}

def Fusion_ChainedDotOp : FusionOp<"chained_dot", [Pure, AttrSizedOperandSegments, AllTypesMatch<["weight", "result"]>]> {
  let summary = "In a chain: the sum of `weight * value` over one axis, where `margin` is not negative and `live` holds";
  let description = [{ `live` and `block_size` are as in an online softmax. }];
  let arguments = (ins AnyFloat:$weight, AnyFloat:$value, Optional<Index>:$margin, Optional<I1>:$live, I64Attr:$axis,
                       OptionalAttr<TypeAttr>:$precision, OptionalAttr<DenseI64ArrayAttr>:$block_size);
  let results = (outs AnyFloat:$result);
  let assemblyFormat = [{
    $weight `,` $value `axis` $axis (`margin` $margin^)? (`live` $live^)? attr-dict `:` type($value) `->` type($result)
  }];
}

def Fusion_FaultOp : FusionOp<"fault", [AttrSizedOperandSegments]> {
  let summary = "Makes the call fail where the condition holds; `{0}` and `{1}` show an index and its bound";
  let description = [{ In a kernel it has the status, a code and the call's number in place of the message. }];
  let arguments = (ins I1:$condition, Variadic<I64>:$shown, Variadic<AnyType>:$status, OptionalAttr<StrAttr>:$message,
                       UnitAttr:$assertion);
  let assemblyFormat = [{
    `if` $condition (`showing` $shown^)? ($message^)? (`to` $status^ `:` type($status))? attr-dict
  }];
}

def Fusion_GuardOp : FusionOp<"guard"> {
  let summary = "Nothing is written if the call has failed; in a kernel it has the status and the call's number";
  let arguments = (ins Variadic<AnyType>:$status);
  let assemblyFormat = "(`on` $status^ `:` type($status))? attr-dict";
}

def Fusion_YieldOp : FusionOp<"yield", [Terminator, SameVariadicOperandSize]> {
  let summary = "Writes a value to each output, at an offset; if `ordered`, at one reduced point after another";
  let arguments = (ins Variadic<AnyType>:$values, Variadic<Index>:$offsets, UnitAttr:$ordered);
  let assemblyFormat = "(`ordered` $ordered^)? $values `at` $offsets attr-dict (`:` type($values)^)?";
}
