//! `jit`: when it compiles, and that what it computes is never stale.

mod captures;
mod config;
mod counts;
mod explain;
mod freshness;
mod rules;
mod shapes;
mod wrappers;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sateen::jit::{Backend, Config, ConfigScope};
use sateen::{Compiler, Device, Executable, Program, Tensor};

/// Keeps other tests from calling `reset`, which is process-wide, and starts from no entries.
pub fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    let guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    sateen::jit::reset();
    guard
}

/// A backend that keeps each graph.
#[derive(Default)]
pub struct Counter(Mutex<Vec<Program>>);

impl Counter {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// The count, which then starts again.
    fn take(&self) -> usize {
        self.0.lock().unwrap().drain(..).count()
    }

    fn last(&self) -> String {
        self.0.lock().unwrap().last().unwrap().to_string()
    }
}

impl Backend for Counter {
    fn compile(&self, program: &Program, device: &Device) -> sateen::Result<Executable> {
        self.0.lock().unwrap().push(program.clone());
        Compiler::new().compile(program, device)
    }
}

fn shapes(automatic: bool, static_by_default: bool) -> ConfigScope {
    Config::patch(|config| {
        (config.automatic_dynamic_shapes, config.assume_static_by_default) = (automatic, static_by_default);
        (config.cache_size_limit, config.accumulated_cache_size_limit) = (usize::MAX, usize::MAX);
    })
}

fn under_static() -> ConfigScope {
    shapes(false, true)
}

fn under_auto() -> ConfigScope {
    shapes(true, true)
}

fn under_dynamic() -> ConfigScope {
    shapes(true, false)
}

/// 0, 1, 2 and so on, in this shape.
fn ramp(shape: &[usize]) -> Tensor {
    let elements: Vec<_> = (0..shape.iter().product()).map(|i: usize| i as f32).collect();
    Tensor::from_slice(&elements, shape, &Device::cpu())
}

fn vector(elements: &[f32]) -> Tensor {
    Tensor::from_slice(elements, &[elements.len()], &Device::cpu())
}

#[track_caller]
fn values(result: sateen::Result<Tensor>) -> Vec<f32> {
    result.unwrap().to_vec().unwrap()
}

/// The result must be `expected` of each of 0, 1, 2 and so on.
#[track_caller]
fn assert_maps(result: sateen::Result<Tensor>, size: usize, expected: impl Fn(f32) -> f32) {
    assert_eq!(values(result), (0..size).map(|i| expected(i as f32)).collect::<Vec<_>>());
}

#[track_caller]
fn failure<T>(result: sateen::Result<T>) -> String {
    result.err().expect("it must fail").to_string()
}
