//! The machine that emits IR: one op for each primitive, on scalars or on vectors of one length.

use std::cell::{Cell, RefCell};

use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Scalar, Type, Value};

use super::lanes::{Id, Lanes, Machine, Primitive};

/// Emits ops ahead of the one being expanded.
pub struct Emitter {
    builder: Cell<Builder>,
    /// A type with the shape that new constants get.
    shape: Cell<Type>,
    values: RefCell<Vec<Value>>,
}

impl Emitter {
    pub fn before(op: Op) -> Self {
        Self { builder: Builder::before(op).into(), shape: op.result().ty().into(), values: RefCell::default() }
    }

    pub fn input(&self, value: Value) -> Lanes<'_> {
        Lanes::new(self, self.name(value))
    }

    pub fn value(&self, id: Id) -> Value {
        self.values.borrow()[id]
    }

    fn name(&self, value: Value) -> Id {
        let mut values = self.values.borrow_mut();
        values.push(value);
        values.len() - 1
    }

    fn names(&self, values: impl IntoIterator<Item = Value>) -> Vec<Id> {
        values.into_iter().map(|value| self.name(value)).collect()
    }

    fn values(&self, ids: &[Id]) -> Vec<Value> {
        ids.iter().map(|&id| self.value(id)).collect()
    }

    /// Runs `emit` with another insertion point and shape.
    fn within<T>(&self, builder: Builder, shape: Type, emit: impl FnOnce() -> T) -> T {
        let outer = (self.builder.replace(builder), self.shape.replace(shape));
        let result = emit();
        self.builder.set(outer.0);
        self.shape.set(outer.1);
        result
    }
}

/// Applies `function` to a scalar, or in a loop to each lane of a vector.
fn map_lanes(b: Builder, input: Value, function: impl Fn(Builder, Value) -> Value) -> Value {
    let [lanes] = input.ty().shape()[..] else { return function(b, input) };
    // The lanes rotate past the first, since indexing registers by a variable takes memory or a special mode.
    let first = [("static_position", Attr::ints(b.at, &[0]))];
    let rotation = [("mask", Attr::ints(b.at, &(1..lanes).chain([0]).collect::<Vec<_>>()))];
    b.for_loop([0, lanes, 1].map(|bound| b.index(bound)), &[input], |b, _, carried| {
        let result = function(b, b.value("vector.extract", carried, input.ty().element(), &first));
        let updated = b.value("vector.insert", &[result, carried[0]], input.ty(), &first);
        vec![b.value("vector.shuffle", &[updated, updated], input.ty(), &rotation)]
    })[0]
}

impl Machine for Emitter {
    fn float(&self, kind: Scalar, value: f64) -> Id {
        self.name(self.builder.get().float(self.shape.get().with(kind), value))
    }

    fn int(&self, kind: Scalar, value: i64) -> Id {
        self.name(self.builder.get().int(self.shape.get().with(kind), value))
    }

    fn kind(&self, value: Id) -> Scalar {
        self.value(value).scalar()
    }

    fn apply(&self, primitive: Primitive, operands: &[Id], result: Scalar) -> Id {
        let (b, operands) = (self.builder.get(), self.values(operands));
        let x = operands[0];
        let op = |name| b.apply(name, &operands);
        self.name(match primitive {
            Primitive::Add => b.add(x, operands[1]),
            Primitive::Sub => b.sub(x, operands[1]),
            Primitive::Mul => b.mul(x, operands[1]),
            Primitive::Div => op("arith.divf"),
            Primitive::Neg => op("arith.negf"),
            Primitive::Fma => op("math.fma"),
            Primitive::Sqrt => op("math.sqrt"),
            Primitive::Abs => op("math.absf"),
            Primitive::Floor => op("math.floor"),
            Primitive::CopySign => op("math.copysign"),
            Primitive::MinNumber => op("arith.minnumf"),
            Primitive::MaxNumber => op("arith.maxnumf"),
            Primitive::Exp2 => op("math.exp2"),
            Primitive::MulHigh => b.op("arith.mului_extended", &operands, &[x.ty(); 2], &[]).results()[1],
            Primitive::And => op("arith.andi"),
            Primitive::Or => op("arith.ori"),
            Primitive::Xor => op("arith.xori"),
            Primitive::ShiftLeft => op("arith.shli"),
            Primitive::ShiftRight => op("arith.shrui"),
            Primitive::ShiftRightSigned => op("arith.shrsi"),
            Primitive::LeadingZeros => op("math.ctlz"),
            Primitive::Compare(cmp) => b.compare(cmp, x, operands[1]),
            Primitive::UnsignedLess => b.compare_unsigned(Cmp::Lt, x, operands[1]),
            Primitive::Select => b.select(x, operands[1], operands[2]),
            Primitive::Bitcast => b.cast("arith.bitcast", x, result),
            Primitive::Convert => match (x.scalar().is_float(), result.is_float()) {
                (false, true) => b.cast("arith.sitofp", x, result),
                (false, false) if x.scalar().bits() < result.bits() => b.cast("arith.extui", x, result),
                _ => b.resize(x, result),
            },
        })
    }

    fn patch(&self, mask: Id, input: Id, usual: Id, rare: &dyn Fn(Id) -> Id) -> Id {
        let b = self.builder.get();
        let [mask, input, usual] = [mask, input, usual].map(|id| self.value(id));
        let rare = |b, lane: Value| self.within(b, lane.ty(), || self.value(rare(self.name(lane))));
        let results = b.if_else(b.any_lane(mask), &[usual.ty()], |b, needed| {
            vec![if needed { b.select(mask, map_lanes(b, input, rare), usual) } else { usual }]
        });
        self.name(results[0])
    }

    fn repeat(&self, state: &[Id], test: &dyn Fn(&[Id]) -> Id, step: &dyn Fn(&[Id]) -> Vec<Id>) -> Vec<Id> {
        let state = self.values(state);
        let types: Vec<Type> = state.iter().map(|value| value.ty()).collect();
        let op = self.builder.get().nest("scf.while", &state, &types, &[], 2);
        for (block, testing) in op.blocks().into_iter().zip([true, false]) {
            let b = Builder::at_end(block);
            let state = self.names(types.iter().map(|&ty| block.add_argument(ty)));
            self.within(b, self.shape.get(), || {
                if testing {
                    let operands = [vec![b.any_lane(self.value(test(&state)))], self.values(&state)].concat();
                    b.op("scf.condition", &operands, &[], &[])
                } else {
                    b.op("scf.yield", &self.values(&step(&state)), &[], &[])
                }
            });
        }
        self.names(op.results())
    }
}
