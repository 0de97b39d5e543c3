//! The 128 bytes of a tensor map. NVIDIA's layout is private to its driver, so this one is the simulator's own.

use sateen_runtime::backend::{MapAxis, TensorMap};

const KEY: u32 = u32::from_le_bytes(*b"tmap");
const MAX_RANK: usize = 5;

/// What a kernel takes as its parameter for `map`. The error names the rule of `cuTensorMapEncodeTiled` that it breaks.
pub fn encode_tensor_map(map: &TensorMap) -> Result<[u64; TensorMap::WORDS], String> {
    let TensorMap { address, element_bytes, swizzle_bytes, ref axes } = *map;
    let inner = axes.first().filter(|_| axes.len() <= MAX_RANK).ok_or("a tensor map has 1 to 5 axes")?;
    let row_bytes = u64::from(inner.tile) * u64::from(element_bytes);
    let rules = [
        ([1, 2, 4, 8].contains(&element_bytes), "elements of 1, 2, 4 or 8 bytes"),
        ([0, 32, 64, 128].contains(&swizzle_bytes), "a swizzle of 0, 32, 64 or 128 bytes"),
        (address.is_multiple_of(16), "an address that is a multiple of 16"),
        (axes.iter().all(|axis| (1..=1 << 32).contains(&axis.size)), "sizes from 1 to 2^32"),
        (inner.stride_bytes == element_bytes.into(), "a contiguous first axis"),
        (axes[1..].iter().all(|axis| axis.stride_bytes.is_multiple_of(16)), "strides that are multiples of 16 bytes"),
        (axes.iter().all(|axis| axis.stride_bytes < 1 << 40), "strides below 2^40"),
        (axes.iter().all(|axis| (1..=256).contains(&axis.tile)), "tiles of 1 to 256 along each axis"),
        (row_bytes.is_multiple_of(16), "rows of a tile that are multiples of 16 bytes"),
        (swizzle_bytes == 0 || row_bytes <= swizzle_bytes.into(), "rows of a tile no longer than the swizzle"),
    ];
    if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
        return Err(format!("a tensor map needs {rule}, but this is {map:?}"));
    }
    let mut words = [0; TensorMap::WORDS];
    let header = [KEY.into(), address, element_bytes.into(), swizzle_bytes.into(), axes.len() as u64];
    let axes = axes.iter().flat_map(|axis| [axis.size, axis.stride_bytes | u64::from(axis.tile) << 40]);
    words.iter_mut().zip(header.into_iter().chain(axes)).for_each(|(word, value)| *word = value);
    Ok(words)
}

/// The map that was encoded as these bytes, if one was.
pub(crate) fn decode(bytes: &[u8]) -> Option<TensorMap> {
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let (&[_, address, element_bytes, swizzle_bytes, rank], axes) = words.split_first_chunk()?;
    let axis = |&[size, rest]: &[u64; 2]| MapAxis { size, stride_bytes: rest % (1 << 40), tile: (rest >> 40) as u32 };
    let axes = axes.as_chunks().0.iter().take(rank as usize).map(axis).collect();
    let map = TensorMap { address, element_bytes: element_bytes as u32, swizzle_bytes: swizzle_bytes as u32, axes };
    (encode_tensor_map(&map).ok()? == words[..]).then_some(map)
}

/// Where a byte lies under a swizzle: the number of its 16-byte chunk is XORed with that of its 128-byte line.
pub(crate) fn swizzle(address: usize, swizzle_bytes: usize) -> usize {
    address ^ address >> 3 & swizzle_bytes.saturating_sub(16)
}
