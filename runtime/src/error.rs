//! What can go wrong at run time.

/// The result of a runtime operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of the runtime.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name that is not a device's.
    #[error("unknown device '{0}': expected cpu, cuda:N or hip:N")]
    UnknownDevice(String),
    /// The vendor's driver is not installed, or cannot be used.
    #[error("no {vendor} driver: {reason}")]
    #[non_exhaustive]
    NoDriver {
        /// `NVIDIA` or `AMD`.
        vendor: &'static str,
        /// What was tried, and what came of it.
        reason: String,
    },
    /// The vendor's driver is there, but not the GPU that was asked for.
    #[error("no {vendor} GPU: {reason}")]
    #[non_exhaustive]
    NoGpu {
        /// `NVIDIA` or `AMD`.
        vendor: &'static str,
        /// What the driver found.
        reason: String,
    },
    /// An allocation failed, even after cached memory was given back.
    #[error("out of memory on {device}: cannot allocate {bytes} bytes: {reason}")]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size that was asked for.
        bytes: u64,
        /// The driver's or the system's own text.
        reason: String,
    },
    /// The driver, the system or the simulator refused or failed an operation.
    #[error("{device}: {message}")]
    Device {
        /// The device's name.
        device: String,
        /// The operation, and the driver's own text.
        message: String,
    },
    /// An argument, shape or option that does not fit.
    #[error("{0}")]
    Invalid(String),
    /// A kernel met bad data, such as an index out of range.
    #[error("{0}")]
    Fault(String),
    /// A condition that the program asserts of its data does not hold. It is reported when a fault would be.
    #[error("{0}")]
    Assertion(String),
    /// A bundle that is damaged, malformed or too new, or holds nothing for the device.
    #[error("{0}")]
    Bundle(String),
    /// A kernel that a call needs could not be compiled.
    #[error(transparent)]
    Compile(Box<dyn std::error::Error + Send + Sync>),
    /// Kernels made more records than their capture has room for.
    #[error(
        "the trace buffer is full: kernels made {records} records, and it holds {capacity}; \
         give the capture a larger capacity, or narrow it to fewer blocks or launches"
    )]
    TraceFull {
        /// The capacity that would have been enough.
        records: u64,
        /// The capture's capacity.
        capacity: u64,
    },
    /// A kernel cannot be traced, or a trace is not whole.
    #[error("{0}")]
    Trace(String),
    /// A file could not be read or changed.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: std::path::PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

pub(crate) use require;
