//! `.safetensors`: the header's length in eight bytes, the header in JSON, and the elements.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Contents, StoredArray};
use crate::{DType, Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

fn dtype_of(stored: Dtype) -> Option<DType> {
    Some(match stored {
        Dtype::BOOL => DType::Bool,
        Dtype::I8 => DType::I8,
        Dtype::U8 => DType::U8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        _ => return None,
    })
}

/// Opens a `.safetensors` file, and gives its arrays by name. Those whose element type is no [`DType`] are left out.
pub fn open_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, StoredArray>> {
    let path = path.as_ref();
    let contents = Arc::new(Contents::open(path)?);
    let length = contents.read(path, 0, 8, "the header's length")?;
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(Error::format(path, format_args!("not a safetensors file: its header claims {length} bytes")));
    }
    let metadata: Metadata = serde_json::from_slice(&contents.read(path, 8, length, "the header")?)
        .map_err(|cause| Error::format(path, format_args!("the safetensors header is not valid: {cause}")))?;
    contents.require(path, 8 + length, metadata.data_len() as u64, "the data")?;
    let arrays = metadata.tensors().into_iter().filter_map(|(name, info)| {
        let array = StoredArray {
            path: path.into(),
            contents: contents.clone(),
            offset: 8 + length + info.data_offsets.0 as u64,
            dtype: dtype_of(info.dtype)?,
            shape: info.shape.clone(),
            is_big_endian: false,
            is_column_major: false,
        };
        Some(array.checked().map(|array| (name, array)))
    });
    arrays.collect()
}
