//! Making an array a piece at a time, so that the host never holds all of it.

use crate::{Array, DType, Device, Result};

/// How many elements move at a time.
pub const CHUNK: usize = 1 << 20;

/// Fills a new array with the bytes that `chunk` gives for each start and count of elements.
pub fn fill(
    dtype: DType,
    shape: &[usize],
    device: &Device,
    mut chunk: impl FnMut(usize, usize) -> Result<Vec<u8>>,
) -> Result<Array> {
    let array = Array::zeros(dtype, shape, device)?;
    for start in (0..array.len()).step_by(CHUNK) {
        let count = CHUNK.min(array.len() - start);
        array.view(&[count], &[1], start)?.write_bytes(&chunk(start, count)?)?;
    }
    Ok(array)
}
