//! The entries of each function, and what a hit does.
//!
//! A hit takes a read lock for as long as it tests guards. A miss holds only `compiling` while it works.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use sateen_runtime::sync::{Mutex, RwLock};
use smallvec::SmallVec;

use super::guards::{Guards, size, stored};
use super::piece::{Backend, Compiled, Pieces, Source};
use super::values::{Leaf, Leaves};
use super::{Config, Traceable};
use crate::graph::{Site, mistake};
use crate::tensor::{Repr, eager, random};
use crate::{Array, Device, Result, Tensor};

/// The cache of one function.
#[derive(Default)]
pub(super) struct Function {
    /// Oldest first, so that a call keeps getting the same entry, and with it the same bits.
    pub entries: RwLock<Vec<Arc<Entry>>>,
    pub compiling: Mutex<()>,
    pub has_warned: AtomicBool,
    /// How often it has been reset. A miss that began before a reset may have read what that was meant to forget.
    pub resets: AtomicUsize,
}

pub(super) struct Entry {
    pub config_hash: u64,
    pub backend: Arc<dyn Backend>,
    pub guards: Guards,
    /// The captured tensors that outlived the trace. One that is dropped has been replaced by another, if anything.
    pub owners: Vec<Weak<crate::tensor::Stored>>,
    pub body: Body,
}

pub(super) enum Body {
    Whole(Whole),
    /// The function has breaks, so each call traces it again.
    Broken(Arc<Pieces>),
}

/// A function that is one graph, or that needs none.
pub(super) struct Whole {
    pub graph: Option<(Arc<Compiled>, Vec<Source>)>,
    pub seeds: usize,
    pub outputs: Vec<Source>,
    /// What the function returned, with its tensors blanked.
    pub template: Box<dyn Any + Send + Sync>,
}

struct Registry {
    /// The caches that belong to code.
    by_code: BTreeMap<TypeId, Arc<Function>>,
    by_wrapper: Vec<Weak<Function>>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { by_code: BTreeMap::new(), by_wrapper: Vec::new() });

/// Forgets every function's entries and the sizes that they were called with. The disk cache stays.
pub fn reset() {
    let registry = REGISTRY.lock();
    let functions = registry.by_wrapper.iter().filter_map(Weak::upgrade).chain(registry.by_code.values().cloned());
    let functions: Vec<_> = functions.collect();
    // Dropping an entry may drop a backend, which is the user's code.
    drop(registry);
    for function in functions {
        let _forgotten = {
            // Under the lock, so that whoever reads the new count finds none of the old entries.
            let mut entries = function.entries.write();
            function.resets.fetch_add(1, Ordering::SeqCst);
            std::mem::take(&mut *entries)
        };
        function.has_warned.store(false, Ordering::Relaxed);
    }
}

impl Function {
    /// The cache for a new wrapper of an `F`. Only if `F` holds nothing do all its values compute the same.
    pub fn of<F>() -> Arc<Self> {
        let mut registry = REGISTRY.lock();
        if size_of::<F>() == 0 {
            return registry.by_code.entry(typeid::of::<F>()).or_default().clone();
        }
        if registry.by_wrapper.len() == registry.by_wrapper.capacity() {
            registry.by_wrapper.retain(|function| function.strong_count() > 0);
        }
        let function = Arc::default();
        registry.by_wrapper.push(Arc::downgrade(&function));
        function
    }

    #[inline]
    pub fn find(&self, config_hash: u64, backend: &Arc<dyn Backend>, leaves: &Leaves) -> Option<Arc<Entry>> {
        let fits = |entry: &&Arc<Entry>| {
            entry.is_for(config_hash, backend) && entry.guards.check(leaves).is_ok() && entry.is_current()
        };
        self.entries.read().iter().find(fits).cloned()
    }
}

impl Entry {
    #[inline]
    pub fn is_for(&self, config_hash: u64, backend: &Arc<dyn Backend>) -> bool {
        self.config_hash == config_hash && Arc::ptr_eq(&self.backend, backend)
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        self.owners.iter().all(|owner| owner.strong_count() > 0)
    }
}

impl Whole {
    /// The graph's results for arguments that meet the guards.
    pub fn run(&self, leaves: &Leaves, config: &Config) -> Result<Vec<Array>> {
        let Some((compiled, sources)) = &self.graph else {
            return (0..self.seeds).try_for_each(|_| random::draw(&Device::cpu()).map(drop)).map(|()| vec![]);
        };
        let tensor = |source: &Source| if let Source::Leaf(leaf) = source { stored(leaves, *leaf) } else { None };
        let device = sources.iter().find_map(tensor).map_or(&compiled.device, |stored| &stored.device);
        let (mut seeds, mut scalars) = (Vec::new(), Vec::new());
        for _ in 0..self.seeds {
            seeds.push(random::draw(device)?);
        }
        for (position, leaf) in leaves.all.iter().enumerate() {
            if let Leaf::Scalar(scalar) = leaf {
                scalars.push((position, scalar.upload(device)?));
            } else if let Some(size) = size(leaves, position) {
                scalars.push((position, eager::carrier(size, device)?));
            }
        }
        let mut arguments = SmallVec::<[&Array; 8]>::new();
        for source in sources {
            arguments.push(match source {
                Source::Leaf(leaf) => match stored(leaves, *leaf) {
                    Some(stored) => &stored.array,
                    None => &scalars[scalars.partition_point(|(position, _)| position < leaf)].1,
                },
                Source::Earlier(array) | Source::Weight(array, _) => array,
                Source::Seed(seed) => &seeds[*seed],
                Source::Result(_) => unreachable!("a graph's result is not its argument"),
            });
        }
        if compiled.donated.is_empty() || config.verify_correctness {
            return compiled.run(&arguments, device, config);
        }
        // The runtime copies an array that has a second handle.
        let kept = compiled.donated.iter().filter(|&&position| !self.is_given_up(&sources[position], leaves));
        let _handles: Vec<_> = kept.map(|&position| arguments[position].clone()).collect();
        // SAFETY: a donated array with no second handle belongs to a tensor that was moved into this call.
        Ok(unsafe { compiled.executable.call_overwriting(device.stream(), &arguments) }?)
    }

    /// Whether nobody can look at the tensor behind `source` once the call has begun.
    fn is_given_up(&self, source: &Source, leaves: &Leaves) -> bool {
        let &Source::Leaf(leaf) = source else { return false };
        leaves.is_moved(leaf)
            && matches!(leaves.all[leaf], Leaf::Tensor(Tensor(Repr::Stored(stored))) if Arc::strong_count(stored) == 1)
            && !self.outputs.iter().any(|output| matches!(output, Source::Leaf(returned) if *returned == leaf))
    }
}

/// The value that `template` is with its tensors taken from `outputs`.
#[inline]
pub(super) fn assemble<T: Traceable>(template: &T, outputs: &[Source], results: Vec<Array>, leaves: &Leaves) -> T {
    // One result is the common case, and needs neither a list nor a clone.
    if let [Source::Result(0)] = outputs {
        let mut results = results.into_iter();
        return template.rebuild(&mut || results.next().expect("the graph has this result").into());
    }
    let results: Vec<_> = results.into_iter().map(Tensor::from).collect();
    let mut outputs = outputs.iter();
    template.rebuild(&mut || match outputs.next() {
        Some(Source::Result(result)) => results[*result].clone(),
        // Run without `jit`, the code would make this tensor anew on each call.
        Some(Source::Weight(array, Some(owner))) if owner.is_temporary() => match array.copy() {
            Ok(copy) => copy.into(),
            Err(error) => Tensor::poisoned(mistake(Site::caller(), error.to_string())),
        },
        Some(Source::Earlier(array) | Source::Weight(array, _)) => array.clone().into(),
        Some(&Source::Leaf(leaf)) if let Leaf::Tensor(tensor) = leaves.all[leaf] => tensor.clone(),
        _ => unreachable!("each tensor of a result has a source, which is no seed or scalar"),
    })
}
