//! Random tensors.
//!
//! Each thread has a generator, from which each random tensor draws one seed. Element `i` is then a hash of the seed
//! and `i`, written in ordinary ops, so it fuses with its users and has the same bits behind it on every device. In a
//! trace the seed is an argument, which every call draws anew.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Dim, Shape, Tensor, eager};
use crate::graph::{Site, blame};
use crate::jit::trace;
use crate::{Array, DType, Device};

/// SplitMix64: the step between states, and the rounds of shifting and multiplying that mix one.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const ROUNDS: [(u32, u64); 3] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
/// The bits of an `f32`'s significand.
const BITS: u32 = 24;

thread_local! {
    static STATE: Cell<u64> = {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        Cell::new(THREADS.fetch_add(1, Ordering::Relaxed))
    };
}

/// Restarts this thread's random tensors: the same seed gives the same ones, with or without `jit`.
///
/// Inside `jit` it breaks the graph.
#[track_caller]
pub fn set_seed(seed: u64) {
    trace::interrupt("set_seed", Site::caller());
    STATE.set(seed);
}

/// The seed of the next random tensor, on `device`.
pub(crate) fn draw(device: &Device) -> crate::Result<Array> {
    STATE.set(STATE.get().wrapping_add(STEP));
    let seed = ROUNDS.iter().fold(STATE.get(), |z, (shift, factor)| (z ^ z >> shift).wrapping_mul(*factor));
    Ok(Array::from_slice(&[seed as i64], &[], device)?)
}

/// A logical shift. Without its low bits a number divides exactly, whatever its sign.
fn shift_right(z: &Tensor, bits: u32) -> Tensor {
    ((z & (-1_i64 << bits)) / (1_i64 << bits)) & ((u64::MAX >> bits) as i64)
}

/// Two independent vectors, uniform in `[0, 1)`.
fn uniform_pair(seed: &Tensor, count: &Dim) -> [Tensor; 2] {
    let states = Tensor::iota(DType::I64, [count], 0, seed.device()) * (STEP as i64) + seed;
    let hashes = ROUNDS.iter().fold(states, |z, &(shift, factor)| (shift_right(&z, shift) ^ z) * (factor as i64));
    let halves = [shift_right(&hashes, 64 - BITS), hashes & ((1_i64 << BITS) - 1)];
    halves.map(|bits| bits.convert(DType::I32).convert(DType::F32) * 0.5_f64.powi(BITS as i32))
}

impl Tensor {
    /// Random `f32`s, uniform in `[0, 1)`. [`set_seed`] makes them repeatable.
    #[track_caller]
    pub fn rand(shape: impl Into<Shape>, device: &Device) -> Self {
        Self::random("rand", shape.into(), device, |seed, count| uniform_pair(seed, count)[0].clone())
    }

    /// Random `f32`s, normal with mean 0 and variance 1. [`set_seed`] makes them repeatable.
    #[track_caller]
    pub fn randn(shape: impl Into<Shape>, device: &Device) -> Self {
        Self::random("randn", shape.into(), device, |seed, count| {
            let [radius, angle] = uniform_pair(seed, count);
            (-2.0 * (1.0 - radius).log()).sqrt() * (angle * std::f64::consts::TAU).cos()
        })
    }

    #[track_caller]
    fn random(name: &'static str, shape: Shape, device: &Device, vector: fn(&Self, &Dim) -> Self) -> Self {
        let (site, mut count) = (Site::caller(), Dim::from(1));
        for dim in shape.iter() {
            // The reshape reports a negative size.
            count = count * dim.max(0);
        }
        let flat = match trace::is_active() {
            true => trace::within(site, |trace| trace.seed(device, site)).map(|seed| vector(&seed, &count)),
            false => count.specialized(site).and_then(|count| {
                let build = |_: &_, seed: &[Self], count: &[Dim]| vector(&seed[0], &count[0]);
                let run = |seed| eager::run(&eager::Op::Named(name), &[&seed], &[count], device, build);
                draw(device).and_then(run).map(Self::from).map_err(|error| blame(site, &error))
            }),
        };
        flat.unwrap_or_else(Self::poisoned).reshape(shape)
    }
}
