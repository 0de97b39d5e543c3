//! Hashes and compact bytes for cache entries. The bytes follow field order, so only the same build may read them.

pub use blake3;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The bytes of `value`.
///
/// # Panics
///
/// If `value`'s own `Serialize` fails, which a derived one never does.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data always serialises")
}

/// The value that [`encode`] turned into `bytes`, or `None` if they are not one.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}
