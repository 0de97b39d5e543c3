//! The codes that kernels store in a status word, and their messages.
//!
//! A fault may surface after its executable is gone, so the table belongs to the process. Equal messages share a code,
//! which keeps it from growing when a program is loaded again and again.

use std::collections::BTreeMap;

use crate::sync::Mutex;
use crate::{Error, Result};

static CODES: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());

/// The code, never 0, that stands for `message`.
pub(crate) fn code(message: &str) -> u32 {
    let mut codes = CODES.lock();
    let next = codes.len() as u32 + 1;
    *codes.entry(message.to_owned()).or_insert(next)
}

/// The error that a status word holds, if any.
#[inline]
pub(crate) fn check(status: u32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let message = CODES.lock().iter().find(|(_, code)| **code == status).map(|(message, _)| message.clone());
    Err(Error::Fault(message.unwrap_or_else(|| format!("a kernel reported the unknown fault {status}"))))
}
