//! The error codes that the mocks return. Both vendors number them alike.

use std::ffi::CStr;

use sateen_sim::Vendor;

pub type Code = u32;
pub type Outcome<T = ()> = Result<T, Code>;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const STUB_LIBRARY: Code = 34;
pub const NO_DEVICE: Code = 100;
pub const INVALID_IMAGE: Code = 200;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const DRIVER_MISMATCH: Code = 803;

/// A code's name and description.
pub fn describe(vendor: Vendor, code: Code) -> Option<(&'static CStr, &'static CStr)> {
    let (cuda, hip, text) = match code {
        INVALID_VALUE => (c"CUDA_ERROR_INVALID_VALUE", c"hipErrorInvalidValue", c"invalid argument"),
        OUT_OF_MEMORY => (c"CUDA_ERROR_OUT_OF_MEMORY", c"hipErrorOutOfMemory", c"out of memory"),
        NO_DEVICE => (c"CUDA_ERROR_NO_DEVICE", c"hipErrorNoDevice", c"no device is detected"),
        INVALID_IMAGE => (c"CUDA_ERROR_INVALID_IMAGE", c"hipErrorInvalidImage", c"device kernel image is invalid"),
        NOT_FOUND => (c"CUDA_ERROR_NOT_FOUND", c"hipErrorNotFound", c"named symbol not found"),
        NOT_READY => (c"CUDA_ERROR_NOT_READY", c"hipErrorNotReady", c"device not ready"),
        ILLEGAL_ADDRESS => (c"CUDA_ERROR_ILLEGAL_ADDRESS", c"hipErrorIllegalAddress", c"illegal memory access"),
        _ => return None,
    };
    Some((if vendor == Vendor::Nvidia { cuda } else { hip }, text))
}
