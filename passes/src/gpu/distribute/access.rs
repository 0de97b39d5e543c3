//! Loads and stores of global memory.

use sateen_dialects::ir::{Attr, Builder, Cmp, Op, Result, Scalar, Type, Value};
use sateen_dialects::tile::{self, Window, ZEROED};

use super::{Condition, Lane, barrier, int32, pack, pack_group, resize, unpack, unpack_groups, vector_of};
use crate::gpu::facts::{Facts, NEAR_BYTES};
use crate::gpu::layout::Layout;
use crate::target::Target;

/// The address operands of `tile.read` and `tile.write`, in bytes.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Address {
    pub base: Value,
    pub origin: Value,
    pub offset: Value,
    pub displacement: i64,
    pub limit: Option<Value>,
}

impl Address {
    /// `offset` bytes into `base`.
    pub fn at(b: Builder, base: Value, offset: Value) -> Self {
        Self { base, origin: b.index(0), offset, displacement: 0, limit: None }
    }

    fn access(self, b: Builder, name: &str, values: &[Value], results: &[Type], condition: Condition) -> Op {
        let mut operands = [&[self.base, self.origin, self.offset], values].concat();
        let guards = [if let Condition::If(condition) = condition { Some(condition) } else { None }, self.limit];
        let counts: Vec<_> = operands.iter().map(|_| 1).chain(guards.map(|guard| guard.iter().len())).collect();
        operands.extend(guards.into_iter().flatten());
        b.op(name, &operands, results, &[("displacement", Attr::i64(b.at, self.displacement)), b.segments(&counts)])
    }

    /// A `tile.read`.
    pub fn read(self, b: Builder, ty: Type, condition: Condition) -> Value {
        match condition {
            Condition::Never => b.int(ty, 0),
            _ => self.access(b, "tile.read", &[], &[ty], condition).result(),
        }
    }

    /// A `tile.read` for one of `op`'s vectors, which is zeroed if `op` is.
    fn read_for(self, b: Builder, op: Op, ty: Type, condition: Condition) -> Value {
        let value = self.read(b, ty, condition);
        if let (Some(read), Some(flag)) = (value.defined_by("tile.read"), op.attr(ZEROED)) {
            read.set_attr(ZEROED, flag);
        }
        value
    }

    /// A `tile.read_matrices`.
    pub(super) fn read_matrices(self, b: Builder, ty: Type, transposed: bool) -> Value {
        let mut attrs = vec![("displacement", Attr::i64(b.at, self.displacement))];
        attrs.extend(transposed.then(|| ("transposed", Attr::unit(b.at))));
        b.value("tile.read_matrices", &[self.base, self.origin, self.offset], ty, &attrs)
    }

    /// A `tile.transfer`.
    fn transfer(self, b: Builder, to: Self, bytes: i64, condition: Condition) {
        let condition =
            if condition == Condition::Never { Condition::If(b.int(b.ty(Scalar::I1), 0)) } else { condition };
        let op = self.access(b, "tile.transfer", &[to.base, to.origin, to.offset], &[], condition);
        op.set_attr("to_displacement", Attr::i64(b.at, to.displacement));
        op.set_attr("bytes", Attr::i64(b.at, bytes));
    }

    /// A `tile.write`.
    pub fn write(self, b: Builder, value: Value, condition: Condition) {
        if condition != Condition::Never {
            self.access(b, "tile.write", &[value], &[], condition);
        }
    }
}

fn in_bytes(b: Builder, base: Value, elements: Value) -> Value {
    b.mul(elements, b.int(elements.ty(), base.scalar().bytes()))
}

/// Whether the target can copy the tile in `window` asynchronously, `bytes` at a time from each thread of `layout`.
pub fn can_copy(target: &Target, facts: &Facts, window: &Window, layout: &Layout, bytes: i64) -> bool {
    let can_follow_order = bytes == target.vector_bytes
        && window.mask.is_none_or(|mask| splat(mask).is_some())
        && (0..2).all(|axis| facts.is_near(window, layout.shape, axis));
    let has_form = if target.copies_in_order { can_follow_order } else { bytes >= 4 };
    target.copies_asynchronously && has_form && !layout.threads().contains(&0)
}

/// The scalar that all of a tile's elements are, if it is made so.
fn splat(tile: Value) -> Option<Value> {
    tile.defined_by("tile.splat").map(|op| op.operand(0))
}

impl Lane {
    /// The positions that span what a lane could move at once in an access.
    fn run(&self, op: Op, layout: &Layout) -> Vec<i64> {
        let run = |axis| layout.run(axis, self.widths[&op][axis]);
        std::cmp::max_by_key(run(0), run(1), Vec::len)
    }

    /// The groups of registers that move at once in a load or a store.
    fn vectors(&self, op: Op, layout: &Layout) -> Vec<Vec<usize>> {
        layout.groups(&self.run(op, layout))
    }

    /// Whether each register's element is inside an extent and a mask.
    fn valid(
        &self,
        b: Builder,
        layout: &Layout,
        extent: [Value; 2],
        mask: Option<Value>,
    ) -> impl Fn(usize) -> Condition + use<> {
        let [rows, columns] = [0, 1].map(|axis| self.within(b, layout, axis, extent[axis]));
        let mask = mask.map(|mask| splat(mask).map_or_else(|| unpack(b, mask), |all| vec![all; layout.count()]));
        move |register| {
            let masked = mask.as_ref().map_or(Condition::Always, |mask| Condition::If(mask[register]));
            rows[register].and(b, columns[register]).and(b, masked)
        }
    }

    /// The address of each register's element, and whether to access it.
    fn places<'l>(
        &self,
        b: Builder,
        window: &Window,
        layout: &'l Layout,
    ) -> impl Fn(usize) -> (Address, Condition) + use<'l> {
        // An axis of size 1 has no stride to speak of.
        let stride = |axis: usize| if layout.shape[axis] > 1 { window.strides[axis] } else { b.index(0) };
        let strides = [0, 1].map(|axis| in_bytes(b, window.base, stride(axis)));
        // A stride that is small goes into the offset, or for each register into the displacement if it is known. Any
        // other moves the origin for each register, and makes the offset wide only if lanes differ along its axis.
        let is_near = [0, 1].map(|axis| self.facts.is_near(window, layout.shape, axis));
        let near = [0, 1].map(|axis| strides[axis].as_int().filter(|_| is_near[axis]));
        let varies = |&axis: &usize| layout.threads().into_iter().any(|image| layout.coordinate(image, axis) != 0);
        let width = if (0..2).filter(varies).all(|axis| is_near[axis]) { Scalar::I32 } else { Scalar::I64 };
        let term =
            |axis| b.mul(b.cast("arith.extui", self.coordinate(layout, axis), width), resize(b, strides[axis], width));
        let offset = (0..2).filter(varies).map(term).reduce(|x, y| b.add(x, y)).unwrap_or_else(|| int32(b, 0));
        let origin = in_bytes(b, window.base, window.origin);
        let (mut start, mut extent) = (Address { origin, ..Address::at(b, window.base, offset) }, window.extent);
        let all = window.mask.and_then(splat).filter(|_| self.target.checks_limits && width == Scalar::I32);
        // In a single row the offset grows with the column, so the extent is a limit on it.
        if self.target.checks_limits && layout.shape[0] == 1 && near[1] > Some(0) && extent[1].as_int().is_none() {
            // A read for an iteration past its loop's end has a negative extent, and a mask that lets nothing through.
            let may_be_negative = window.mask.is_some() && all.is_none();
            let columns = if may_be_negative { b.max(extent[1], b.index(0)) } else { extent[1] };
            start.limit = Some(b.resize(b.mul(columns, strides[1]), Scalar::I32));
            extent[1] = b.index(layout.shape[1]);
        }
        // A mask that is the same everywhere is a limit too.
        if let Some(all) = all {
            start.limit = Some(b.select(all, start.limit.unwrap_or_else(|| int32(b, NEAR_BYTES)), int32(b, 0)));
        }
        let valid = self.valid(b, layout, extent, window.mask.filter(|_| all.is_none()));
        move |register| {
            let mut address = start;
            for axis in 0..2 {
                let steps = layout.coordinate(layout.position(register), axis);
                match near[axis] {
                    Some(stride) => address.displacement += steps * stride,
                    None if is_near[axis] => {
                        let distance = b.mul(resize(b, strides[axis], width), b.int(b.ty(width), steps));
                        address.offset = b.add(address.offset, distance);
                    }
                    None => address.origin = b.add(address.origin, b.mul(strides[axis], b.index(steps))),
                }
            }
            (address, valid(register))
        }
    }

    pub(super) fn load(&self, b: Builder, op: Op) -> Value {
        let (window, layout) = (Window::of(op), self.layout(op.result()));
        let place = self.places(b, &window, &layout);
        let read = |group: &[usize]| {
            let (address, valid) = place(group[0]);
            address.read_for(b, op, vector_of(window.base.ty(), group.len()), valid)
        };
        pack(b, &unpack_groups(b, &self.vectors(op, &layout), read))
    }

    pub(super) fn copy(&self, b: Builder, op: Op) -> Result {
        let (mut window, staged) = (Window::of(op), self.slot(b, op.operand(6))?);
        let like = op.attr("like").and_then(Attr::as_type).expect("the op was verified");
        let refusal = || op.error(format!("{} cannot copy this tile asynchronously", self.target.name));
        let mut layout = Layout::in_type(like, op.location(), self.threads)?;
        let mut run = self.run(op, &layout);
        run.truncate(run.iter().zip(&staged.swizzle.vector).take_while(|(x, y)| x == y).count());
        let bytes = window.base.scalar().bytes() << run.len();
        let agrees =
            layout.shape == tile::shape(op.operand(6)) && window.mask.is_none_or(|mask| self.layout(mask) == layout);
        if !agrees || !can_copy(self.target, &self.facts, &window, &layout, bytes) {
            return Err(refusal());
        }
        if self.target.copies_in_order {
            layout = staged.swizzle.in_order(layout).ok_or_else(refusal)?;
        }
        // Copies whose origins differ by constants share one. A limit would count the constant too.
        let mut ahead = 0;
        if let Some(sum) =
            window.origin.defined_by("arith.addi").filter(|_| window.mask.is_none() && layout.shape[0] > 1)
            && let Some(elements) = sum.operand(1).as_int().filter(|elements| (0..NEAR_BYTES / 16).contains(elements))
        {
            (window.origin, ahead) = (sum.operand(0), elements * window.base.scalar().bytes());
        }
        let (place, offset) = (self.places(b, &window, &layout), self.offset(&staged, &layout.threads()));
        for group in layout.groups(&run) {
            let (mut address, valid) = place(group[0]);
            address.displacement += ahead;
            address.transfer(b, staged.address(b, offset, layout.position(group[0])), bytes, valid);
        }
        Ok(())
    }

    pub(super) fn gather(&self, b: Builder, op: Op) -> Value {
        let (base, layout) = (op.operand(0), self.layout(op.result()));
        let valid = self.valid(b, &layout, tile::extent(op), tile::mask(op));
        let offsets = unpack(b, in_bytes(b, base, op.operand(1)));
        let read =
            |(register, offset)| Address::at(b, base, offset).read_for(b, op, base.ty().element(), valid(register));
        pack(b, &offsets.into_iter().enumerate().map(read).collect::<Vec<_>>())
    }

    pub(super) fn store(&self, b: Builder, op: Op) {
        let (window, layout) = (Window::of(op), self.layout(tile::stored(op)));
        let place = self.places(b, &window, &layout);
        let (registers, original) = (unpack(b, tile::stored(op)), self.is_original(&layout));
        self.in_order(b, window.base, || {
            for group in self.vectors(op, &layout) {
                let (address, valid) = place(group[0]);
                address.write(b, pack_group(b, &registers, &group), valid.and(b, original));
            }
        });
    }

    /// A lane reports the first of its bad indices, in one branch.
    pub(super) fn fault(&self, b: Builder, op: Op) {
        let layout = self.layout(tile::stored(op));
        let valid = self.valid(b, &layout, tile::extent(op), tile::mask(op));
        let bad: Vec<_> = (0..layout.count()).map(valid).collect();
        let [no, yes] = [0, 1].map(|truth| b.int(b.ty(Scalar::I1), truth));
        b.when(bad.iter().fold(no, |any, is_bad| is_bad.select(b, yes, any)), |b| {
            let candidates = bad.iter().zip(unpack(b, tile::stored(op))).rev();
            let none = b.int(b.ty(Scalar::I64), 0);
            tile::report(b, op, candidates.fold(none, |later, (is_bad, index)| is_bad.select(b, index, later)));
        });
    }

    /// A `memref.load`, which every thread makes.
    pub(super) fn load_uniform(&self, b: Builder, op: Op) -> Value {
        uniform(b, op.operand(0), op.operand(1)).read(b, op.result().ty(), Condition::Always)
    }

    /// A `memref.store`, which the first thread makes.
    pub(super) fn store_uniform(&self, b: Builder, op: Op) {
        let first = Condition::If(b.compare(Cmp::Eq, self.thread, int32(b, 0)));
        self.in_order(b, op.operand(1), || uniform(b, op.operand(1), op.operand(2)).write(b, op.operand(0), first));
    }

    /// Runs `store` between barriers if the kernel also reads `base`, since other threads may be the readers.
    fn in_order(&self, b: Builder, base: Value, store: impl FnOnce()) {
        let is_read =
            base.users().any(|op| matches!(op.name(), "tile.load" | "tile.copy" | "tile.gather" | "memref.load"));
        let fence = || is_read.then(|| barrier(b));
        fence();
        store();
        fence();
    }
}

fn uniform(b: Builder, base: Value, index: Value) -> Address {
    Address { origin: in_bytes(b, base, index), ..Address::at(b, base, int32(b, 0)) }
}
