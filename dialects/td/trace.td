include "base.td"

def Trace_Dialect : Dialect {
  let name = "trace";
  let cppNamespace = "::sateen::trace";
  let summary = "Events that a kernel records while a capture is open, and that vanish otherwise";
}

class TraceOp<string mnemonic, list<Trait> traits = []> : SateenOp<Trace_Dialect, mnemonic, traits>;

def Payload : AnyTypeOf<[AnySignlessInteger, Index]>;

def Trace_StartOp : TraceOp<"start"> {
  let summary = "Opens a named range, and gives the `i32` token that closes it";
  let arguments = (ins StrAttr:$name, Optional<Payload>:$value);
  let results = (outs I32:$token);
  let assemblyFormat = "$name (`,` $value^ `:` type($value))? attr-dict";
}

def Trace_StopOp : TraceOp<"stop"> {
  let summary = "Closes a token's range; `late` reads the clock only after a trip to memory, behind earlier loads";
  let arguments = (ins I32:$token, UnitAttr:$late);
  let assemblyFormat = "(`late` $late^)? $token attr-dict";
}

def Trace_InactiveOp : TraceOp<"inactive", [Pure]> {
  let summary = "A token that `trace.stop` ignores";
  let results = (outs I32:$token);
  let assemblyFormat = "attr-dict";
}

def Trace_MarkOp : TraceOp<"mark"> {
  let summary = "Records a named instant";
  let arguments = (ins StrAttr:$name, Optional<Payload>:$value);
  let assemblyFormat = "$name (`,` $value^ `:` type($value))? attr-dict";
}
