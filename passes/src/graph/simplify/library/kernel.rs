//! One kernel of a call. It is written either on tiles, or as scalar code for each of many *items*.
//!
//! On a GPU an item is a thread's work, and on a CPU a grid point loops over a batch of them.

use std::collections::HashMap;

use sateen_core::element::dtype_of;
use sateen_core::target::Target;
use sateen_dialects::builtin::{self, ModuleOp};
use sateen_dialects::func::{self, FuncOp};
use sateen_dialects::ir::{Attr, Builder, Cmp, Scalar, Type, Value};
use sateen_dialects::tile::{self, MULTIPLE_OF, SCHEDULE};
use sateen_dialects::{memref, plan, scf};

use super::call::Call;
use crate::gpu::{Address, Condition, SHARED_BYTES, THREADS, block_id, thread_id};
use crate::graph::scalar::stored_type;
use crate::kernel::Schedule;

/// The threads in a block of items.
const BLOCK: i64 = 128;

pub struct Kernel {
    pub target: &'static Target,
    /// The end of its body.
    pub b: Builder,
    host: Builder,
    function: FuncOp,
    /// The host's value for each argument, unless each launch gives its own.
    parameters: Vec<Option<Value>>,
    /// The items of one grid point, or 1 for a kernel on tiles.
    batch: i64,
}

/// A kernel that is ready to be launched.
pub struct Launcher(Kernel);

impl Kernel {
    /// A kernel on tiles, which a block of `subgroups` holds on a GPU.
    pub fn on_tiles<const S: usize>(call: &Call<S>, name: &str, subgroups: i64) -> Self {
        let module: ModuleOp = call.host.create(builtin::Module);
        let function = Builder::at_end(module.body()).function(name, &[], &[]);
        let subgroups = if call.target.has_subgroups() { subgroups } else { 1 };
        function.set_attr(SCHEDULE, Schedule { subgroups, ..Schedule::default() }.attr(call.host.at));
        let b = Builder::at_end(function.body());
        Self { target: call.target, b, host: call.host, function, parameters: vec![], batch: 1 }
    }

    /// A kernel on items, of which a CPU's grid point takes `batch`.
    pub fn on_items<const S: usize>(call: &Call<S>, name: &str, batch: i64) -> Self {
        let kernel = Self::on_tiles(call, name, 1);
        if !call.target.has_subgroups() {
            return Self { batch, ..kernel };
        }
        kernel.function.set_attr(THREADS, Attr::i64(call.host.at, BLOCK));
        kernel.function.set_attr(SHARED_BYTES, Attr::i64(call.host.at, 0));
        Self { batch: BLOCK, ..kernel }
    }

    fn pass(&mut self, value: Option<Value>, ty: Type) -> Value {
        self.parameters.push(value);
        self.function.body().add_argument(ty)
    }

    /// The host's memory, inside the kernel.
    pub fn memory(&mut self, memory: Value) -> Value {
        let dtype = dtype_of(memory.scalar()).expect("it is a tensor's");
        self.pass(Some(memory), self.b.ty(stored_type(dtype)).memory(None))
    }

    /// The host's size, inside the kernel.
    pub fn size(&mut self, size: Value) -> Value {
        match size.as_int() {
            Some(size) => self.b.index(size),
            None => self.pass(Some(size), size.ty()),
        }
    }

    /// A size that each launch gives.
    pub fn variable(&mut self) -> Value {
        self.pass(None, self.b.ty(Scalar::Index))
    }

    /// Ends the kernel here if the call has failed, so that the rest may trust what earlier kernels have checked.
    pub fn exit_on_failure(&mut self) {
        let word_ty = self.host.ty(Scalar::I32).memory(None);
        let status = self.host.create(plan::Status { message: "", word_ty }).word();
        let status = self.pass(Some(status), word_ty);
        let call = self.size(self.host.emit(plan::CallNumber));
        self.b.create(tile::Exit { status, call, condition: self.b.int(self.b.ty(Scalar::I1), 0) });
    }

    /// Runs `body` on this grid point's share of `count` items.
    pub fn for_items(&self, count: Value, body: impl FnOnce(Builder, Value)) {
        let b = self.b;
        let batch = b.index(self.batch);
        if self.target.has_subgroups() {
            let item = b.add(b.mul(block_id(b, i32::MAX.into()), batch), thread_id(b, BLOCK));
            b.when(b.compare(Cmp::Lt, item, count), |b| body(b, item));
        } else {
            let first = b.mul(b.emit(tile::Point), batch);
            b.for_each([first, b.min(b.add(first, batch), count), b.index(1)], body);
        }
    }

    /// One item's read of an element.
    pub fn read(&self, b: Builder, memory: Value, offset: Value) -> Value {
        let ty = memory.ty().element();
        if self.target.has_subgroups() {
            address(b, memory, offset).read(b, ty, Condition::Always)
        } else {
            b.emit(memref::Load { memref: memory, indices: &[offset], ty })
        }
    }

    /// One item's write of an element.
    pub fn write(&self, b: Builder, memory: Value, offset: Value, value: Value) {
        if self.target.has_subgroups() {
            address(b, memory, offset).write(b, value, Condition::Always);
        } else {
            b.create(memref::Store { value, memref: memory, indices: &[offset] });
        }
    }

    pub fn finish(self) -> Launcher {
        self.finish_aligned(&HashMap::new())
    }

    /// Ends a kernel that is launched only where some of its arguments are multiples of a number.
    pub fn finish_aligned(self, multiples: &HashMap<Value, i64>) -> Launcher {
        let at = self.b.at;
        self.b.create(func::Return { operands: &[] });
        let arguments = self.function.body().arguments();
        let types: Vec<_> = arguments.iter().map(|argument| argument.ty()).collect();
        self.function.set_function_type(Type::function(at, &types, &[]));
        if !multiples.is_empty() {
            let facts = |argument: &Value| {
                let fact = multiples.get(argument).map(|&multiple| (MULTIPLE_OF, Attr::i64(at, multiple)));
                Attr::dictionary(at, fact.as_slice())
            };
            self.function.set_arg_attrs(Attr::list(at, &arguments.iter().map(facts).collect::<Vec<_>>()));
        }
        Launcher(self)
    }
}

impl Launcher {
    /// Launches it on `count` items or tiles, each of about `work` operations, before any other kernel is written.
    pub fn launch(&self, count: Value, work: Value, variables: &[Value]) {
        let Kernel { host, function, parameters, batch, .. } = &self.0;
        let mut variables = variables.iter().copied();
        let parameters: Vec<_> = parameters.iter().filter_map(|given| given.or_else(|| variables.next())).collect();
        let grid = host.div_ceil(count, host.index(*batch));
        let work = host.mul(count, work);
        host.create(plan::Launch { kernel: &function.sym_name(), grid, work, parameters: &parameters });
    }
}

fn address(b: Builder, memory: Value, offset: Value) -> Address {
    Address::at(b, memory, b.resize(b.mul(offset, b.index(memory.scalar().bytes())), Scalar::I64))
}

/// Applies `step` to some values for as long as `test` holds of them.
pub fn repeat<const N: usize>(
    b: Builder,
    inits: [Value; N],
    test: impl FnOnce(Builder, [Value; N]) -> Value,
    step: impl FnOnce(Builder, [Value; N]) -> [Value; N],
) -> [Value; N] {
    let types = inits.map(Value::ty);
    let op = b.create(scf::While { inits: &inits, types: &types });
    let before = Builder::at_end(op.before());
    let tested = types.map(|ty| op.before().add_argument(ty));
    before.create(scf::Condition { condition: test(before, tested), args: &tested });
    let after = Builder::at_end(op.after());
    after.create(scf::Yield { values: &step(after, types.map(|ty| op.after().add_argument(ty))) });
    std::array::from_fn(|position| op.results()[position])
}

/// The first position in `start..end` that is not below what is sought, or else `end`.
pub fn bisect(b: Builder, range: [Value; 2], is_below: impl FnOnce(Builder, Value) -> Value) -> Value {
    let halve = |b: Builder, [low, high]: [Value; 2]| {
        let middle = b.div(b.add(low, high), b.index(2));
        let is_below = is_below(b, middle);
        [b.select(is_below, b.add(middle, b.index(1)), low), b.select(is_below, high, middle)]
    };
    repeat(b, range, |b, [low, high]| b.compare(Cmp::Lt, low, high), halve)[0]
}

/// The quotient and the remainder. A divisor is 0 only where no item exists, but a division can be hoisted out of that.
pub fn divide(b: Builder, x: Value, divisor: Value) -> [Value; 2] {
    let divisor = b.max(divisor, b.index(1));
    [b.div(x, divisor), b.rem(x, divisor)]
}

/// 1 if `size` is above `limit`, and otherwise 0.
pub fn exceeds(b: Builder, size: Value, limit: i64) -> Value {
    b.min(b.div(size, b.index(limit + 1)), b.index(1))
}

/// A read by a whole grid point.
pub fn load(b: Builder, memory: Value, offset: Value) -> Value {
    b.emit(memref::Load { memref: memory, indices: &[offset], ty: memory.ty().element() })
}

/// An element of a tensor of positions, read by a whole grid point.
pub fn position(b: Builder, positions: Value, offset: Value) -> Value {
    b.resize(load(b, positions, offset), Scalar::Index)
}

/// Where a group starts: at the end of the one before, or at 0.
pub fn start_of(b: Builder, ends: Value, number: Value) -> Value {
    let zero = b.index(0);
    b.if_else(b.compare(Cmp::Gt, number, zero), &[zero.ty()], |b, has_earlier| {
        vec![if has_earlier { position(b, ends, b.sub(number, b.index(1))) } else { zero }]
    })[0]
}
