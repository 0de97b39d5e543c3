//! Where a dot reads its operands.
//!
//! One that is in scratch memory, or is a plain load with strides that suit, is read where it lies. Any other is
//! packed by an ordinary nest, which thus computes its producers too, and outside the loops in which it stays the same.

use sateen_core::target::CACHE_LINE;
use sateen_dialects::arith;
use sateen_dialects::ir::{Builder, Op, Scalar, Value};
use sateen_dialects::tile::{self, DotOp, GatherOp, ReduceOp, Window};

use super::shape::Dot;
use crate::cpu::blocking::{MAX_LANES, UNPACKED_ROWS};
use crate::cpu::build::{load_scalar, reaches, walk};
use crate::cpu::kernel::Kernel;
use crate::cpu::nest::Nest;
use crate::cpu::scratch::Buffer;
use crate::cpu::sink::Sink;
use crate::cpu::transpose::is_transposed;
use crate::kernel::query::{is_elementwise, outermost};

/// The rows that are packed at a time from a transposed left operand: whole blocks, and whole squares of a transpose.
const TRANSPOSED_BAND: i64 = 48;

/// Memory that holds an operand.
#[derive(Clone, Copy)]
pub enum Source {
    Scratch(Buffer),
    Memory(Window),
    /// Contiguous rows of this memory, which start at the offsets in the buffer.
    Rows(Value, Buffer),
}

impl Source {
    pub fn memory(&self) -> Value {
        match self {
            Self::Scratch(buffer) => buffer.memory,
            Self::Memory(window) => window.base,
            Self::Rows(base, _) => *base,
        }
    }

    /// The distance between rows (side 0) or columns (side 1).
    pub fn stride(&self, b: Builder, side: usize) -> Value {
        match self {
            Self::Scratch(buffer) => b.index([buffer.pitch, 1][side]),
            Self::Memory(window) => window.strides[side],
            Self::Rows(..) if side == 1 => b.index(1),
            Self::Rows(..) => unreachable!("gathered rows are no distance apart"),
        }
    }

    pub fn offset(&self, b: Builder, row: Value, column: Value) -> Value {
        match self {
            Self::Scratch(buffer) => buffer.offset(b, row, column),
            Self::Memory(Window { origin, strides, .. }) => {
                b.add(b.add(*origin, b.mul(row, strides[0])), b.mul(column, strides[1]))
            }
            Self::Rows(_, starts) => {
                let start = load_scalar(b, starts.memory, starts.offset(b, row, b.index(0)));
                b.add(b.resize(start, Scalar::Index), column)
            }
        }
    }
}

/// Gives `dot` operands of its accumulator's type, which is the type that is packed. Gives its right operand as it was.
pub fn widen_operands(dot: DotOp) -> Value {
    let scalar = dot.formats().accumulator;
    let widened = |operand: Value| {
        // Users of one tile share its buffer.
        let suits = |wide: &Value| wide.scalar() == scalar && wide.block() == operand.block();
        let known = operand.users_of::<arith::ExtFOp>().map(|widening| widening.result()).find(suits);
        let next = operand.op().map_or(operand.block().first(), Op::next).expect("the dot follows its operand");
        let b = Builder::before(next);
        // An epilogue's own comes after the dot.
        known.and_then(Value::op).filter(|&op| op != next).into_iter().for_each(|op| b.adopt(op));
        known.unwrap_or_else(|| b.located(operand.location()).resize(operand, scalar))
    };
    let narrow = dot.rhs();
    dot.set_lhs(widened(dot.lhs()));
    dot.set_rhs(widened(narrow));
    narrow
}

/// Where `operand` lies already, if all of `extent` can be read there.
fn find(kernel: &Kernel, operand: Value, extent: [Value; 2]) -> Option<Source> {
    match kernel.buffer(operand, tile::shape(operand), extent) {
        Some(buffer) => Some(Source::Scratch(buffer)),
        None => kernel.plain_load(operand, extent).map(Source::Memory),
    }
}

/// The rows of an operand where they lie, if it is a gather of contiguous ones, as a convolution's is.
fn find_rows(b: Builder, kernel: &mut Kernel, dot: &Dot, operand: Value, extent: [Value; 2]) -> Option<Source> {
    let operand = Some(operand).filter(|operand| !kernel.buffers.contains_key(operand))?;
    let gather = operand
        .defining::<GatherOp>()
        .filter(|op| op.mask().is_none() && operand.scalar() == dot.op.result().scalar())?;
    let starts = gather.row_starts().filter(|_| reaches(tile::extent(*gather), tile::shape(operand), extent))?;
    let rows = tile::shape(starts)[0];
    let buffer = Buffer { rows, pitch: 1, ..kernel.allocate_shaped(starts.ty(), [1, rows]) };
    kernel.copy(b, [(starts, buffer, Some([extent[0], b.index(1)]))]);
    Some(Source::Rows(gather.base(), buffer))
}

/// Packs all of `operand` into `buffer`, as early as it is known.
fn pack(kernel: &mut Kernel, dot: &Dot, operand: Value, extent: [Value; 2], buffer: Buffer) -> Source {
    let place = outermost(*dot.op, &[operand]);
    let b = Builder::before(place);
    let is_known = |size: Value| !dot.op.ancestors().take_while(|&op| op != place).any(|op| op.block() == size.block());
    let extent = [0, 1].map(|side| match extent[side] {
        size if is_known(size) => size,
        size => b.index(size.as_int().unwrap_or(tile::shape(operand)[side])),
    });
    kernel.copy(b, [(operand, buffer, Some(extent))]);
    Source::Scratch(buffer)
}

/// The buffer of a tile that `operand` only scales and that has served its other users, such as attention's weights.
/// Overwriting it takes no more of the cache.
fn spent(kernel: &Kernel, dot: &Dot, operand: Value, extent: [Value; 2]) -> Option<Buffer> {
    let scaling = operand.defining::<arith::MulFOp>().filter(|_| operand.has_one_use())?;
    let tile = scaling.lhs();
    let is_served = |user: Op| user == *scaling || (user.isa::<ReduceOp>() && kernel.emitted.contains(&user));
    let is_own = tile.op().is_some_and(|op| is_elementwise(op) && op.block() == dot.op.block());
    kernel.buffer(tile, tile::shape(tile), extent).filter(|_| is_own && tile.users().all(is_served))
}

/// The right operand, which was `narrow` before it was widened.
pub fn right(b: Builder, kernel: &mut Kernel, dot: &Dot, narrow: Value) -> Source {
    let operand = dot.op.rhs();
    let extent = [dot.k, dot.columns];
    let element = dot.op.result().ty().element();
    let [k, _] = tile::shape(operand);
    let has_few_rows = tile::shape(dot.op.result())[0] <= UNPACKED_ROWS;
    // Rows that are a large power of two apart crowd into a few of the second-level cache's sets.
    let is_spread = |pitch: i64| {
        let period = 1 << (pitch * element.scalar().bytes()).trailing_zeros().min(16);
        period >= CACHE_LINE && k * period <= kernel.target.cache_bytes[1] / 4
    };
    // An operand of small K that few blocks use is not worth a copy, wherever its rows lie.
    let is_brief =
        tile::shape(dot.op.result())[0] <= 4 * UNPACKED_ROWS && k * CACHE_LINE <= kernel.target.cache_bytes[0] / 4;
    // With few rows, widening an element each time that it is used costs less than a pass of its own.
    let narrow = has_few_rows.then_some(narrow);
    let suits = |source: &Source| {
        let is_compact =
            |pitch: i64| pitch <= dot.width || pitch * k * element.scalar().bytes() <= kernel.target.cache_bytes[0];
        let is_wide = source.memory().scalar() == element.scalar();
        let is_local = matches!(source, Source::Scratch(_))
            || source.stride(b, 0).as_int().is_some_and(|pitch| is_compact(pitch) || (is_brief && is_spread(pitch)));
        let is_contiguous = source.stride(b, 1).as_int() == Some(1) || tile::shape(operand)[1] == 1;
        is_contiguous && (has_few_rows || (is_wide && is_local))
    };
    let found = [operand].into_iter().chain(narrow).find_map(|value| find(kernel, value, extent)).filter(suits);
    // Overlapping windows take a fraction of the cache that their copy would.
    found.or_else(|| find_rows(b, kernel, dot, operand, extent)).unwrap_or_else(|| {
        let panels = || kernel.allocate_panels(element, tile::shape(operand), dot.width);
        let buffer = spent(kernel, dot, operand, extent).unwrap_or_else(panels);
        pack(kernel, dot, operand, extent, buffer)
    })
}

/// The left operand.
pub enum Left {
    Whole(Source),
    /// It is packed into the buffer, this many rows at a time.
    Bands(Buffer, i64),
}

impl Left {
    pub fn prepare(b: Builder, kernel: &mut Kernel, dot: &Dot) -> Self {
        let operand = dot.op.lhs();
        let extent = [dot.rows, dot.k];
        let ty = dot.op.result().ty();
        let [rows, k] = tile::shape(operand);
        // Where rows are not contiguous, each step along K takes a line of its own.
        let is_brief =
            2 * k * CACHE_LINE <= kernel.target.cache_bytes[0] && tile::shape(dot.op.result())[1] <= MAX_LANES;
        let suits = |source: &Source| {
            let is_local = is_brief || source.stride(b, 1).as_int().is_some_and(|stride| stride.abs() <= 1);
            source.memory().scalar() == ty.scalar() && is_local
        };
        if let Some(source) =
            find(kernel, operand, extent).filter(suits).or_else(|| find_rows(b, kernel, dot, operand, extent))
        {
            return Self::Whole(source);
        }
        let is_wanted_later = operand.users().any(|user| user != *dot.op && !kernel.emitted.contains(&user));
        let is_shared = is_wanted_later && operand.block() == dot.op.block() && operand.scalar() == ty.scalar();
        if is_shared || outermost(*dot.op, &[operand]) != *dot.op {
            let buffer = kernel.allocate_shaped(ty, [rows, k]);
            let source = pack(kernel, dot, operand, extent, buffer);
            if is_shared && !kernel.buffers.contains_key(&operand) {
                kernel.buffers.insert(operand, Buffer { filled: Some(extent), ..buffer });
            }
            return Self::Whole(source);
        }
        let is_crossing = kernel.loads(operand, extent).into_iter().any(is_transposed);
        let band = if is_crossing { TRANSPOSED_BAND.min(rows) } else { dot.height };
        Self::Bands(kernel.allocate_shaped(ty, [band, k]), band)
    }

    /// Calls `body` with each range of rows, once it can be read from the source.
    pub fn for_each_band(
        &self,
        b: Builder,
        kernel: &mut Kernel,
        dot: &Dot,
        body: impl FnOnce(Builder, &mut Kernel, [Value; 2], Source),
    ) {
        match *self {
            Self::Whole(source) => body(b, kernel, [b.index(0), dot.rows], source),
            Self::Bands(buffer, height) => walk(b, [b.index(0), dot.rows], height, |b, first| {
                let rows = [first, b.min(b.add(first, b.index(height)), dot.rows)];
                let band = Buffer { first_row: Some(first), ..buffer };
                Nest::new(Sink::Copy(dot.op.lhs(), band), [dot.rows, dot.k]).only_rows(rows).emit(b, kernel);
                body(b, kernel, rows, Source::Scratch(band));
            }),
        }
    }
}
