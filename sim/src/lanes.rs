//! Registers as rows of 32-bit lanes, and the lane-wise operations that both vendors decode into.
//!
//! A 64-bit value takes two adjacent rows. Constants and temporaries are rows too, so an operation
//! never asks what kind of operand it has, and its loop over the lanes vectorises.

use std::collections::HashMap;
use std::sync::Arc;

use crate::block::Block;
use crate::fault::Outcome;
use crate::float::{Format, Real, Rounding, saturate};
use crate::memory::POISON;

/// The index of a row.
pub(crate) type Reg = usize;
pub(crate) type Row<const N: usize> = [u32; N];

/// The lanes in a mask, in rising order.
pub(crate) fn each(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub(crate) fn first(mask: u64) -> usize {
    each(mask).next().unwrap_or(0)
}

/// A value with its lowest `bits` set.
pub(crate) const fn ones(bits: u32) -> u64 {
    if bits >= 64 { u64::MAX } else { (1 << bits) - 1 }
}

pub(crate) fn sign_extend(value: u64, bits: u32) -> i64 {
    (value as i64) << (64 - bits) >> (64 - bits)
}

/// The vector registers of one wave, and the lanes that the current instruction writes.
pub(crate) struct Regs<const N: usize> {
    pub rows: Vec<Row<N>>,
    pub mask: u64,
}

impl<const N: usize> Regs<N> {
    pub const ALL: u64 = ones(N as u32);

    pub fn empty() -> Self {
        Self { rows: Vec::new(), mask: 0 }
    }

    pub fn reset(&mut self, layout: &Layout) {
        self.rows.clear();
        self.rows.extend(layout.initial.iter().map(|&value| [value; N]));
    }

    #[inline(always)]
    pub fn write(&mut self, reg: Reg, row: &Row<N>) {
        if self.mask == Self::ALL { self.rows[reg] = *row } else { self.blend(reg, row) }
    }

    #[inline(never)]
    fn blend(&mut self, reg: Reg, row: &Row<N>) {
        let target = &mut self.rows[reg];
        each(self.mask).for_each(|lane| target[lane % N] = row[lane % N]);
    }

    /// Reads lanes of type `T`.
    #[inline(always)]
    pub fn view<T: Lane>(&self, reg: Reg) -> impl Fn(usize) -> T {
        let (low, high) = (&self.rows[reg], &self.rows[reg + T::TYPE.words() - 1]);
        move |lane| T::from_bits(u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    /// The mask of all lanes, active or not, where a row of booleans is true.
    pub fn pack(&self, reg: Reg) -> u64 {
        let half = |row: &[u32]| row.iter().enumerate().fold(0, |mask, (i, x)| mask | (x & 1).wrapping_neg() & 1 << i);
        self.rows[reg].chunks_exact(32).rev().fold(0, |mask, row| mask << 32 | u64::from(half(row)))
    }

    #[inline(always)]
    fn map<A: Lane, B: Lane, C: Lane, D: Lane>(&mut self, operands: &Operands, f: impl Fn(A, B, C) -> D) {
        let (mut low, mut high) = ([0; N], [0; N]);
        {
            let [a, b, c] = operands.sources;
            let (a, b, c) = (self.view(a), self.view(b), self.view(c));
            for lane in 0..N {
                let bits = f(a(lane), b(lane), c(lane)).bits();
                (low[lane], high[lane]) = (bits as u32, (bits >> 32) as u32);
            }
        }
        self.write(operands.target, &low);
        if D::TYPE.words() == 2 {
            self.write(operands.target + 1, &high);
        }
    }
}

/// Hands out the rows of a kernel, and remembers what each holds when a wave starts.
#[derive(Default)]
pub(crate) struct Layout {
    initial: Vec<u32>,
    constants: HashMap<u64, Reg>,
    temporaries: Vec<Reg>,
    in_use: usize,
}

impl Layout {
    pub fn allocate(&mut self, words: usize) -> Reg {
        self.initial.resize(self.initial.len() + words, POISON);
        self.initial.len() - words
    }

    pub fn constant(&mut self, bits: u64) -> Reg {
        *self.constants.entry(bits).or_insert_with(|| {
            self.initial.extend([bits as u32, (bits >> 32) as u32]);
            self.initial.len() - 2
        })
    }

    /// Two rows that are free until the next [`Layout::release`].
    pub fn temporary(&mut self) -> Reg {
        if self.in_use == self.temporaries.len() {
            let fresh = self.allocate(2);
            self.temporaries.push(fresh);
        }
        self.in_use += 1;
        self.temporaries[self.in_use - 1]
    }

    pub fn release(&mut self) {
        self.in_use = 0;
    }
}

/// How an operation reads the bits of a lane.
#[derive(Clone, Copy, PartialEq, Debug)]
pub(crate) enum Type {
    Bool,
    Unsigned(u32),
    Signed(u32),
    Float(Format),
}

impl Type {
    pub const fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits(),
        }
    }

    pub const fn words(self) -> usize {
        self.bits().div_ceil(32) as usize
    }

    /// The value of an integer of this type.
    pub fn integer(self, bits: u64) -> i128 {
        match self {
            Self::Signed(width) => sign_extend(bits, width).into(),
            _ => (bits & ones(self.bits())).into(),
        }
    }

    /// The integer of this type that is closest to `value`.
    pub fn clamp(self, value: i128) -> i128 {
        match self {
            Self::Signed(width) => value.clamp(-1 << (width - 1), ones(width - 1).into()),
            _ => value.clamp(0, ones(self.bits()).into()),
        }
    }
}

/// A value in one lane. Reading ignores the bits above it; writing clears them.
pub(crate) trait Lane: Copy + Send + Sync + 'static {
    const TYPE: Type;
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! lanes {
    ($($lane:ty: $kind:expr, $from:expr, $to:expr;)*) => {$(
        impl Lane for $lane {
            const TYPE: Type = $kind;
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                $from(bits)
            }
            #[inline(always)]
            fn bits(self) -> u64 {
                u64::from($to(self))
            }
        }
    )*};
}

lanes! {
    bool: Type::Bool, |bits| bits & 1 != 0, u8::from;
    u16: Type::Unsigned(16), |bits| bits as u16, u32::from;
    u32: Type::Unsigned(32), |bits| bits as u32, u64::from;
    u64: Type::Unsigned(64), std::convert::identity, std::convert::identity;
    i16: Type::Signed(16), |bits| bits as i16, i16::cast_unsigned;
    i32: Type::Signed(32), |bits| bits as i32, i32::cast_unsigned;
    i64: Type::Signed(64), |bits| bits as i64, i64::cast_unsigned;
    f32: Type::Float(Format::F32), |bits| f32::from_bits(bits as u32), f32::to_bits;
    f64: Type::Float(Format::F64), f64::from_bits, f64::to_bits;
}

pub(crate) struct Operands {
    target: Reg,
    sources: [Reg; 3],
}

type Loop<const N: usize> = Arc<dyn Fn(&mut Regs<N>, &Operands) + Send + Sync>;

/// A pure function of up to three operands, applied to every lane. It is also applied to the garbage
/// in inactive lanes, so it must accept any bits.
#[derive(Clone)]
pub(crate) struct Alu<const N: usize> {
    run: Loop<N>,
    pub result: Type,
    pub sources: Vec<Type>,
}

impl<const N: usize> Alu<N> {
    pub fn unary<A: Lane, D: Lane>(f: impl Fn(A) -> D + Send + Sync + 'static) -> Self {
        Self { sources: vec![A::TYPE], ..Self::ternary(move |a, _: u32, _: u32| f(a)) }
    }

    pub fn binary<A: Lane, B: Lane, D: Lane>(f: impl Fn(A, B) -> D + Send + Sync + 'static) -> Self {
        Self { sources: vec![A::TYPE, B::TYPE], ..Self::ternary(move |a, b, _: u32| f(a, b)) }
    }

    pub fn ternary<A: Lane, B: Lane, C: Lane, D: Lane>(f: impl Fn(A, B, C) -> D + Send + Sync + 'static) -> Self {
        let run: Loop<N> = Arc::new(move |regs, operands| regs.map(operands, &f));
        Self { run, result: D::TYPE, sources: vec![A::TYPE, B::TYPE, C::TYPE] }
    }

    /// An operation whose types are known only when it is decoded. It is slower: one call for each
    /// active lane. `f` gets its operands without the bits above their types.
    pub fn dynamic(result: Type, sources: &[Type], f: impl Fn([u64; 3]) -> u64 + Send + Sync + 'static) -> Self {
        Self::erased(result, sources, Box::new(f))
    }

    fn erased(result: Type, sources: &[Type], f: Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>) -> Self {
        let types: [Type; 3] = std::array::from_fn(|i| sources.get(i).copied().unwrap_or(Type::Bool));
        let (widths, kept) = (types.map(|ty| (ty.words() - 1, ones(ty.bits()))), ones(result.bits()));
        let run: Loop<N> = Arc::new(move |regs, operands| {
            for lane in each(regs.mask) {
                let word = |reg: Reg| u64::from(regs.rows[reg][lane]);
                let read = |reg: Reg, (high, kept): (usize, u64)| (word(reg) | word(reg + high) << 32) & kept;
                let bits = f(std::array::from_fn(|i| read(operands.sources[i], widths[i]))) & kept;
                regs.rows[operands.target][lane] = bits as u32;
                if kept >> 32 != 0 {
                    regs.rows[operands.target + 1][lane] = (bits >> 32) as u32;
                }
            }
        });
        Self { run, result, sources: sources.to_vec() }
    }

    /// A fused multiply-add followed by `finish`, on the host's own instruction where it has one.
    pub fn fma<T: Real>(finish: impl Fn(T) -> T + Copy + Send + Sync + 'static) -> Self {
        let portable = Self::ternary(move |a, b, c| finish(T::fma(a, b, c)));
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("fma") {
            #[target_feature(enable = "fma")]
            fn run<const N: usize, T: Real>(regs: &mut Regs<N>, operands: &Operands, finish: impl Fn(T) -> T) {
                regs.map(operands, |a, b, c| finish(T::fma(a, b, c)));
            }
            // SAFETY: the host was just found to have the one feature that `run` needs.
            return Self { run: Arc::new(move |regs, operands| unsafe { run(regs, operands, finish) }), ..portable };
        }
        portable
    }

    pub fn copy(words: usize) -> Self {
        if words == 2 { Self::unary(|a: u64| a) } else { Self::unary(|a: u32| a) }
    }

    /// Moves `bits` bits at `offset` to the bottom of a word, extending them.
    pub fn extract(offset: u32, bits: u32, signed: bool) -> Self {
        let (left, right) = (32 - offset - bits, 32 - bits);
        if signed {
            Self::unary(move |a: i32| a << left >> right)
        } else {
            Self::unary(move |a: u32| a << left >> right)
        }
    }

    /// Replaces `bits` bits at `offset` of the first operand by the bottom of the second.
    pub fn insert(offset: u32, bits: u32) -> Self {
        let field = (ones(bits) as u32) << offset;
        Self::binary(move |a: u32, b: u32| a & !field | b << offset & field)
    }
}

type Effect<W> = Box<dyn Fn(&mut W, &mut Block) -> Outcome + Send + Sync>;

/// Part of a decoded instruction, for a wave whose whole state is `W`.
pub(crate) enum Step<const N: usize, W> {
    Alu(Loop<N>, Operands),
    Effect(Effect<W>),
}

impl<const N: usize, W: AsMut<Regs<N>>> Step<N, W> {
    #[inline(always)]
    pub fn run(&self, wave: &mut W, block: &mut Block) -> Outcome {
        match self {
            Self::Alu(run, operands) => run(wave.as_mut(), operands),
            Self::Effect(effect) => effect(wave, block)?,
        }
        Ok(())
    }
}

/// Collects the steps of the instruction being decoded.
pub(crate) struct Emitter<const N: usize, W> {
    pub layout: Layout,
    steps: Vec<Step<N, W>>,
}

impl<const N: usize, W> Emitter<N, W> {
    pub fn new() -> Self {
        Self { layout: Layout::default(), steps: Vec::new() }
    }

    pub fn assign(&mut self, target: Reg, alu: &Alu<N>, sources: &[Reg]) {
        let sources = std::array::from_fn(|i| sources.get(i).copied().unwrap_or(target));
        self.steps.push(Step::Alu(alu.run.clone(), Operands { target, sources }));
    }

    /// Applies `alu` into a temporary.
    pub fn compute(&mut self, alu: &Alu<N>, sources: &[Reg]) -> Reg {
        let target = self.layout.temporary();
        self.assign(target, alu, sources);
        target
    }

    pub fn effect(&mut self, effect: impl Fn(&mut W, &mut Block) -> Outcome + Send + Sync + 'static) {
        self.steps.push(Step::Effect(Box::new(effect)));
    }

    /// Ends the instruction.
    pub fn finish(&mut self) -> Box<[Step<N, W>]> {
        self.layout.release();
        std::mem::take(&mut self.steps).into()
    }
}

/// Any bitwise function of three operands: bit `4a + 2b + c` of `table` is the result.
pub(crate) fn truth_table(table: u8, a: u32, b: u32, c: u32) -> u32 {
    let pick = |x: u32, set: u8| if set != 0 { x } else { !x };
    (0..8).fold(0, |all, row| all | pick(!0, table >> row & 1) & pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1))
}

/// The outcomes that a comparison accepts. AMD numbers its comparisons by these same bits.
#[derive(Clone, Copy)]
pub(crate) struct Relation(pub u8);

impl Relation {
    pub const LESS: u8 = 1;
    pub const EQUAL: u8 = 2;
    pub const GREATER: u8 = 4;
    pub const UNORDERED: u8 = 8;

    /// One of the six comparisons that both vendors spell alike. None accepts a NaN.
    pub fn named(name: &str) -> Option<Self> {
        ["lt", "eq", "le", "gt", "ne", "ge"]
            .iter()
            .zip(1..)
            .find(|(found, _)| **found == name)
            .map(|(_, bits)| Self(bits))
    }

    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        let accepts = |outcome| self.0 & outcome != 0;
        less & accepts(Self::LESS)
            | equal & accepts(Self::EQUAL)
            | greater & accepts(Self::GREATER)
            | !(less | equal | greater) & accepts(Self::UNORDERED)
    }

    pub fn alu<const N: usize>(self, ty: Type) -> Alu<N> {
        match ty {
            Type::Unsigned(32) => Alu::binary(move |a: u32, b| self.holds(a, b)),
            Type::Signed(32) => Alu::binary(move |a: i32, b| self.holds(a, b)),
            Type::Unsigned(64) => Alu::binary(move |a: u64, b| self.holds(a, b)),
            Type::Signed(64) => Alu::binary(move |a: i64, b| self.holds(a, b)),
            Type::Float(Format::F32) => Alu::binary(move |a: f32, b| self.holds(a, b)),
            Type::Float(format) => Alu::dynamic(Type::Bool, &[ty; 2], move |[a, b, _]| {
                self.holds(format.decode(a), format.decode(b)).into()
            }),
            _ => Alu::dynamic(Type::Bool, &[ty; 2], move |[a, b, _]| self.holds(ty.integer(a), ty.integer(b)).into()),
        }
    }
}

impl<const N: usize> Alu<N> {
    /// The first operand where the third is true, else the second.
    pub fn select(words: usize) -> Self {
        match words {
            2 => Self::ternary(|a: u64, b, pick: bool| if pick { a } else { b }),
            _ => Self::ternary(|a: u32, b, pick: bool| if pick { a } else { b }),
        }
    }

    pub fn flush(format: Format) -> Self {
        Self::dynamic(Type::Float(format), &[Type::Float(format)], move |[a, ..]| format.flush(a))
    }

    /// Clamps to [0, 1].
    pub fn saturate(format: Format) -> Self {
        Self::real(format, 1, |[a, ..]| saturate(a))
    }

    /// A function of `arity` floats, computed in `f64` and rounded to nearest.
    pub fn real(format: Format, arity: usize, f: impl Fn([f64; 3]) -> f64 + Send + Sync + 'static) -> Self {
        let ty = Type::Float(format);
        Self::dynamic(ty, &[ty; 3][..arity], move |bits| {
            format.encode(f(bits.map(|x| format.decode(x))), Rounding::Nearest)
        })
    }

    /// Converts between any two numeric types. Floats saturate on the way to integers, and NaN gives 0.
    pub fn convert(to: Type, from: Type, rounding: Rounding) -> Self {
        Self::dynamic(to, &[from], move |[a, ..]| match (to, from) {
            (Type::Float(to), Type::Float(from)) => to.encode(from.decode(a), rounding),
            (Type::Float(to), _) => to.round(from.integer(a) < 0, from.integer(a).unsigned_abs(), 0, rounding),
            (_, Type::Float(from)) => to.clamp(rounding.integral(from.decode(a)) as i128) as u64,
            _ => to.clamp(from.integer(a)) as u64,
        })
    }
}
