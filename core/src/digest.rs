//! Hashes of plain data, for the cache's keys.
//!
//! A value is hashed through its derived `Serialize`, so no field is forgotten and a float counts by its bits.

use sateen_runtime::encoding::blake3;
use serde::Serialize;

/// A hash that only the same build computes alike.
pub type Digest = [u8; blake3::OUT_LEN];

/// The hash of `value`.
pub fn digest(value: &impl Serialize) -> Digest {
    digest_of_bytes(&minicbor_serde::to_vec(value).expect("plain data always serialises"))
}

/// The hash of bytes, which are not copied.
pub fn digest_of_bytes(bytes: &[u8]) -> Digest {
    blake3::hash(bytes).into()
}

/// Serialises a long field as its hash, from which it cannot be read back, and a short one as it is.
pub(crate) mod abridged {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{Digest, digest_of_bytes};

    const MAX_WHOLE_BYTES: usize = 4096;

    #[derive(Serialize, Deserialize)]
    enum Field {
        Whole(Vec<u8>),
        Hashed(Digest),
    }

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        let is_short = bytes.len() <= MAX_WHOLE_BYTES;
        let field = if is_short { Field::Whole(bytes.to_vec()) } else { Field::Hashed(digest_of_bytes(bytes)) };
        field.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        match Field::deserialize(deserializer)? {
            Field::Whole(bytes) => Ok(bytes),
            Field::Hashed(_) => Err(D::Error::custom("only the hash of this field was kept")),
        }
    }
}
