//! `.safetensors`: the header's length in eight bytes, the header in JSON, and the elements.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{Contents, StoredArray, reason};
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

/// Reads a header, and gives the names of the element types that are newer than the `safetensors` crate, by tensor.
fn parse(header: &[u8]) -> serde_json::Result<(Metadata, BTreeMap<String, String>)> {
    let mut entries: serde_json::Map<String, Json> = serde_json::from_slice(header)?;
    let mut unknown = BTreeMap::new();
    for (name, entry) in entries.iter_mut().filter(|(name, _)| *name != "__metadata__") {
        if let Some(dtype) = entry["dtype"].as_str()
            && Dtype::deserialize(&entry["dtype"]).is_err()
            && let Ok([start, end]) = <[u64; 2]>::deserialize(&entry["data_offsets"])
        {
            unknown.insert(name.clone(), dtype.to_owned());
            // As bytes, it still has its place checked.
            *entry = json!({"dtype": "U8", "shape": [end.saturating_sub(start)], "data_offsets": [start, end]});
        }
    }
    Ok((Metadata::deserialize(Json::Object(entries))?, unknown))
}

/// Opens a `.safetensors` file, and gives its arrays by name. One whose element type is no [`DType`] fails to load.
pub fn open_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, StoredArray>> {
    let path = path.as_ref();
    let contents = Arc::new(Contents::open(path)?);
    let length = contents.read(path, 0, 8, "the header's length")?;
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(Error::format(path, format_args!("not a safetensors file: its header claims {length} bytes")));
    }
    let (metadata, unknown) = parse(&contents.read(path, 8, length, "the header")?)
        .map_err(|cause| Error::format(path, format_args!("the safetensors header is not valid: {cause}")))?;
    contents.require(path, 8 + length, metadata.data_len() as u64, "the data")?;
    let arrays = metadata.tensors().into_iter().map(|(name, info)| {
        let readable = || {
            let lacking = |dtype: &str| format!("Sateen lacks its element type, {dtype}");
            unknown.get(&name).map_or(Ok(()), |dtype| Err(lacking(dtype)))?;
            let array = StoredArray {
                path: path.into(),
                contents: contents.clone(),
                offset: 8 + length + info.data_offsets.0 as u64,
                dtype: dtype_of(info.dtype).ok_or_else(|| lacking(&info.dtype.to_string()))?,
                shape: info.shape.clone(),
                is_big_endian: false,
                is_column_major: false,
                flaw: None,
            };
            array.checked().map_err(reason)
        };
        let array = readable().unwrap_or_else(|why| StoredArray::unreadable(path, &name, info.shape.clone(), why));
        (name, array)
    });
    Ok(arrays.collect())
}
