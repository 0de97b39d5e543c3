//! Moves a fusion into a kernel of its own. Equal kernels are kept once.

use std::collections::HashMap;

use sateen_dialects::graph::{ASSERTION, Fusion};
use sateen_dialects::ir::{Attr, Builder, Op, Scalar, Type, Value};
use sateen_dialects::size::Reader;
use sateen_dialects::tile::{MULTIPLE_OF, SCHEDULE};

use crate::fuse::NAME;
use crate::schedule::Schedule;

/// The kernels of a module.
pub struct Kernels {
    module: Op,
    /// Each kernel's symbol, by its text.
    known: HashMap<String, String>,
}

/// A kernel's function as it is being built, and the host's value for each of its arguments.
struct Outline {
    function: Op,
    parameters: Vec<Value>,
    map: HashMap<Value, Value>,
    reader: Reader,
    /// The status and the call's number, once they are arguments.
    status: Option<[Value; 2]>,
}

impl Kernels {
    pub fn new(module: Op) -> Self {
        Self { module, known: HashMap::new() }
    }

    /// The symbol of the kernel that runs `fusion` by `schedule`, and the values that a launch must pass to it.
    /// Those start with `leading`, which `attr` explains to the kernel.
    pub fn outline(
        &mut self,
        fusion: &Fusion,
        schedule: &Schedule,
        multiples: &[(Value, i64)],
        leading: &[Value],
        attr: Option<(&str, Attr)>,
    ) -> (String, Vec<Value>) {
        let (at, name) = (fusion.op.location(), fusion.op.string(NAME).unwrap_or_default());
        let kernel = Builder::at_end(self.module.body()).located(at).nest("builtin.module", &[], &[], &[], 1);
        let function = Builder::at_end(kernel.body()).function(&format!("fused_{name}"), &[], &[]);
        let reader = fusion.reader.clone();
        let mut outline = Outline { function, parameters: vec![], map: HashMap::new(), reader, status: None };
        leading.iter().for_each(|&value| _ = outline.pass(value, value.ty()));
        attr.into_iter().for_each(|(name, attr)| function.set_attr(name, attr));
        outline.copy(fusion);

        let types: Vec<_> = function.body().arguments().into_iter().map(Value::ty).collect();
        function.set_attr("function_type", Attr::of_type(Type::function(at, &types, &[])));
        function.set_attr(SCHEDULE, schedule.attr(at));
        if !multiples.is_empty() {
            let facts = |parameter: &Value| {
                let known = multiples.iter().filter(|multiple| multiple.0 == *parameter);
                Attr::dictionary(
                    at,
                    &known.map(|multiple| (MULTIPLE_OF, Attr::i64(at, multiple.1))).collect::<Vec<_>>(),
                )
            };
            function.set_attr("arg_attrs", Attr::list(at, &outline.parameters.iter().map(facts).collect::<Vec<_>>()));
        }
        (self.keep(kernel, &name), outline.parameters)
    }

    /// Takes over a hand-written kernel's module, and gives its symbol.
    pub fn adopt(&mut self, kernel: Op) -> String {
        Builder::at_end(self.module.body()).adopt(kernel);
        let name = kernel.body().first().and_then(|function| function.string("sym_name"));
        self.keep(kernel, &name.unwrap_or_default())
    }

    /// Names a kernel's module, or erases it if an equal one is known.
    fn keep(&mut self, kernel: Op, name: &str) -> String {
        let fresh = format!("{name}_{}", self.known.len());
        let symbol = self
            .known
            .entry(kernel.body().ops().into_iter().map(Op::print).collect())
            .or_insert_with(|| fresh.clone())
            .clone();
        if symbol == fresh {
            kernel.set_attr("sym_name", Attr::string(kernel.location(), &symbol))
        } else {
            kernel.erase()
        }
        symbol
    }
}

impl Outline {
    fn pass(&mut self, value: Value, ty: Type) -> Value {
        self.parameters.push(value);
        self.function.body().add_argument(ty)
    }

    fn copy(&mut self, fusion: &Fusion) {
        let (b, host) = (Builder::at_end(self.function.body()), Builder::before(fusion.op));
        for access in &fusion.accesses {
            if !self.map.contains_key(&access.memory) {
                let argument = self.pass(access.memory, access.value.ty().memory(None));
                self.map.insert(access.memory, argument);
            }
        }
        let ops = fusion.op.body().ops();
        let used = fusion.extents.iter().copied().chain(ops.iter().flat_map(|op| op.operands()));
        used.filter(|value| value.block() != fusion.op.body()).for_each(|value| self.capture(value));

        let extents: Vec<_> = fusion.extents.iter().map(|extent| self.map[extent]).collect();
        let outputs: Vec<_> = fusion.writes().map(|write| self.map[&write.memory]).collect();
        let body = Fusion::create(b, &extents, &fusion.reduced, &outputs).body();
        self.map.extend(fusion.op.body().arguments().into_iter().map(|axis| (axis, body.add_argument(axis.ty()))));
        for op in ops {
            let copy = Builder::at_end(body).copy(op, &mut self.map);
            if op.is("graph.fault") || op.is("graph.guard") {
                self.give_status(host, copy);
            }
        }
        b.op("func.return", &[], &[], &[]);
    }

    /// Gives a fault or a guard its operands. A message stays with the launch, so that kernels that differ only in
    /// their messages are equal.
    fn give_status(&mut self, host: Builder, op: Op) {
        let index = host.ty(Scalar::Index);
        let memory = host.ty(Scalar::I32).memory(None);
        let mut attrs = vec![("message", op.attr("message").unwrap_or_else(|| Attr::string(host.at, "")))];
        attrs.extend(op.attr(ASSERTION).map(|flag| (ASSERTION, flag)));
        let given = host.op("plan.status", &[], &[memory, index], &attrs).results();
        let [status, call] = self.status.unwrap_or_else(|| {
            [self.pass(given[0], memory), self.pass(host.value("plan.call_number", &[], index, &[]), index)]
        });
        self.status = Some([status, call]);
        if op.is("graph.guard") {
            return op.set_operands(&[status, call]);
        }
        let operands = op.operands();
        let (name, segments) = host.segments(&[1, operands.len() - 1, 3]);
        op.set_operands(&[operands, vec![status, self.pass(given[1], index), call]].concat());
        op.set_attr(name, segments);
        attrs.into_iter().for_each(|(name, _)| op.remove_attr(name));
    }

    /// Makes a value of the host available. Products are redone in the kernel, which then sees their factors.
    fn capture(&mut self, value: Value) {
        if self.map.contains_key(&value) {
            return;
        }
        let is_cheap = |op: &Op| matches!(op.name(), "arith.constant" | "arith.muli");
        // A kernel takes its arguments not to be negative.
        match value.op().filter(|op| is_cheap(op) || !self.reader.read(value).is_nonnegative()) {
            Some(op) => {
                op.operands().into_iter().for_each(|operand| self.capture(operand));
                Builder::at_end(self.function.body()).copy(op, &mut self.map);
            }
            None => {
                let argument = self.pass(value, value.ty());
                self.map.insert(value, argument);
            }
        }
    }
}
