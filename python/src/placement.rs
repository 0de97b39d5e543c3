//! Where PyTorch's tensors are, where a function runs on them, and the streams and copies in between.

use std::any::Any;
use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use sateen::runtime::Stream;
use sateen::{Array, Device};

use crate::Result;
use crate::dlpack::{self, Location};

#[derive(Clone)]
pub struct Placement {
    /// Where the tensors are. Any argument may also be on the host.
    pub home: Location,
    pub device: Device,
}

/// The value at `key`, made when first asked for.
fn kept<K: Ord, V: Clone>(map: &Mutex<BTreeMap<K, V>>, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
    let mut map = map.lock();
    if let Some(known) = map.get(&key) {
        return Ok(known.clone());
    }
    Ok(map.entry(key).or_insert(make()?).clone())
}

impl Placement {
    pub fn new(home: &str, device: &str) -> Result<Self> {
        static DEVICES: Mutex<BTreeMap<String, Device>> = Mutex::new(BTreeMap::new());
        let device = kept(&DEVICES, device.into(), || Ok(sateen::open_device(device)?))?;
        Ok(Self { home: Location::named(home)?, device })
    }

    /// Whether tensors are on the host and must be copied to the device and back.
    pub fn is_remote(&self) -> bool {
        self.home == Location::HOST && !self.device.is_cpu()
    }

    /// The stream that follows PyTorch's settings: its current one on a GPU, and its number of threads on the CPU.
    pub fn stream(&self, py: Python<'_>, threads: usize) -> Result<Stream> {
        // Each stream caches memory, so it is kept.
        static STREAMS: Mutex<BTreeMap<(Location, u64), Stream>> = Mutex::new(BTreeMap::new());
        if self.is_remote() {
            return Ok(self.device.stream().clone());
        }
        if self.device.is_cpu() {
            let open = || Ok(Device::cpu_with_threads(threads)?.stream().clone());
            return kept(&STREAMS, (self.home, threads as u64), open);
        }
        let raw = dlpack::current_stream(py, self.home)?;
        // SAFETY: PyTorch makes its streams in the device's primary context, and never destroys them.
        kept(&STREAMS, (self.home, raw), || Ok(unsafe { self.device.borrow_stream(raw) }?))
    }

    /// A tensor as an array on the device, with the same strides. It is a copy only if the tensor is elsewhere.
    ///
    /// # Safety
    ///
    /// That of [`dlpack::borrow`].
    pub unsafe fn import(
        &self,
        tensor: &Bound<'_, PyAny>,
        owner: impl Any + Send + Sync,
        stream: &Stream,
    ) -> Result<Array> {
        let host = Device::cpu();
        let stream_at =
            |at| if at == Location::HOST { Some(host.stream()) } else { (at == self.home).then_some(stream) };
        // SAFETY: passed on to the caller.
        let array = unsafe { dlpack::borrow(tensor, owner, stream_at) }?;
        if array.device() == self.device {
            return Ok(array);
        }
        let reach = |(size, stride): (&usize, &usize)| (size - 1) * stride;
        let span = match array.is_empty() {
            true => 0,
            false => array.shape().iter().zip(array.strides()).map(reach).sum::<usize>() + 1,
        };
        Ok(array.view(&[span], &[1], 0)?.to_device(&self.device)?.view(array.shape(), array.strides(), 0)?)
    }
}
