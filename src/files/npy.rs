//! NumPy's formats: `.npy` in versions 1 to 3, and `.npz`, a zip archive of those.
//!
//! An `.npy` file is a magic string, a version, the header's length, a Python dictionary literal, and the elements.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use super::chunks::CHUNK;
use super::{Contents, StoredArray, check_rank, convert, reason};
use crate::{Array, DType, Error, Result};

const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// NumPy's code for each element type, without the byte order.
const CODES: [(DType, &str); 9] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::U8, "u1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

/// Opens an `.npy` file, in either byte order and in C or Fortran order.
pub fn open_npy(path: impl AsRef<Path>) -> Result<StoredArray> {
    parse(path.as_ref(), Contents::open(path.as_ref())?)
}

/// Reads the arrays of an `.npz` file into memory, by name.
pub fn open_npz(path: impl AsRef<Path>) -> Result<BTreeMap<String, StoredArray>> {
    let path = path.as_ref();
    unzip(path, BufReader::new(File::open(path).map_err(Error::file(path))?))
}

pub(crate) fn unzip(path: &Path, reader: impl Read + Seek) -> Result<BTreeMap<String, StoredArray>> {
    let mut archive = zip::ZipArchive::new(reader).map_err(|cause| Error::format(path, cause))?;
    let mut arrays = BTreeMap::new();
    for position in 0..archive.len() {
        let name = archive.name_for_index(position).unwrap_or_default();
        let name = name.strip_suffix(".npy").unwrap_or(name).to_owned();
        let mut read = || {
            let mut entry = archive.by_index(position).map_err(|cause| Error::format(path, cause))?;
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).map_err(Error::file(path))?;
            parse(&path.join(&name), Contents::Memory(bytes))
        };
        let array = read().unwrap_or_else(|error| StoredArray::unreadable(path, &name, Vec::new(), reason(error)));
        arrays.insert(name, array);
    }
    Ok(arrays)
}

fn parse(path: &Path, contents: Contents) -> Result<StoredArray> {
    let start = contents.read(path, 0, contents.len().min(8), "the header")?;
    let width = match start.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some([major, minor]) => return Err(Error::format(path, format_args!("unknown .npy version {major}.{minor}"))),
        _ => return Err(Error::format(path, "not an .npy file: it does not start with \\x93NUMPY and a version")),
    };
    let length = contents.read(path, 8, width, "the header's length")?;
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(Error::format(
            path,
            format_args!("the .npy header has {length} bytes, and the limit is {MAX_HEADER_BYTES}"),
        ));
    }
    let header = contents.read(path, 8 + width, length, "the header")?;
    let header: String = String::from_utf8_lossy(&header).replace('"', "'").split_whitespace().collect();
    let malformed = |key: &str| Error::format(path, format_args!("the .npy header has no valid '{key}'"));
    let field = |key: &str| header.split_once(&format!("'{key}':")).map(|(_, rest)| rest).ok_or_else(|| malformed(key));

    let Some((descr, _)) = field("descr")?.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) else {
        return Err(Error::format(path, "arrays of records are not supported"));
    };
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(&(dtype, _)) = CODES.iter().find(|(_, known)| *known == code) else {
        let known = "bool, int8, uint8, int16, int32, int64, float16, float32 or float64";
        return Err(Error::format(path, format_args!("the element type '{descr}' is not {known}")));
    };
    let is_column_major = match field("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return Err(malformed("fortran_order")),
    };
    let sizes = field("shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
    // Python 2 wrote its long integers with an L.
    let size = |size: &str| size.trim_end_matches('L').parse().ok();
    let shape = sizes.and_then(|(sizes, _)| sizes.split_terminator(',').map(size).collect());
    StoredArray {
        path: path.into(),
        contents: Arc::new(contents),
        offset: 8 + width + length,
        dtype,
        shape: shape.ok_or_else(|| malformed("shape"))?,
        is_big_endian: descr.starts_with('>'),
        is_column_major,
        flaw: None,
    }
    .checked()
}

/// Writes an `.npy` file. The format has no `bf16`, so that is written as `f32`.
pub fn write_npy(path: impl AsRef<Path>, array: &Array) -> Result<()> {
    let path = path.as_ref();
    check_rank(path, array.shape())?;
    let (dtype, code) = CODES.into_iter().find(|(dtype, _)| *dtype == array.dtype()).unwrap_or((DType::F32, "f4"));
    let order = if dtype.bytes() == 1 { '|' } else { '<' };
    let sizes: Vec<_> = array.shape().iter().map(usize::to_string).collect();
    let shape = if sizes.len() == 1 { format!("{},", sizes[0]) } else { sizes.join(", ") };
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The elements start at a multiple of 64, after 10 bytes, the header and a newline.
    let length = (header.len() + 11).next_multiple_of(64) - 10;
    let header = format!("{header:width$}\n", width = length - 1);

    let flat = array.reshape(&[array.len()])?;
    let mut file = File::create(path).map_err(Error::file(path))?;
    let mut write = |bytes: &[u8]| file.write_all(bytes).map_err(Error::file(path));
    write(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes()].concat())?;
    for start in (0..flat.len()).step_by(CHUNK) {
        let chunk = flat.view(&[CHUNK.min(flat.len() - start)], &[1], start)?;
        write(&convert(chunk.to_bytes()?, array.dtype(), dtype))?;
    }
    Ok(())
}
