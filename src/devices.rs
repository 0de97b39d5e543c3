//! Opening any device by name, the simulated ones included.

use crate::{Device, Error, Result, runtime};

/// The device named `cpu`, `cuda:N`, `hip:N`, or `sim:TARGET` for a simulated GPU such as `sim:sm_90a`.
pub fn open_device(name: &str) -> Result<Device> {
    match name.strip_prefix("sim:").map_or_else(|| Device::open(name), sateen_sim::open) {
        Err(runtime::Error::UnknownDevice(name)) => {
            Err(Error::Invalid(format!("unknown device '{name}': expected cpu, cuda:N, hip:N or sim:TARGET")))
        }
        opened => Ok(opened?),
    }
}
