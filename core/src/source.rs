//! Places in the user's source, and messages about them.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use sateen_runtime::sync::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A line and column of a file, both counted from 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Position {
    pub file: String,
    pub line: u32,
    pub column: u32,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

/// An error or a remark, which outlives the module that it is about.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Diagnostic {
    pub position: Option<Position>,
    pub message: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.position {
            Some(position) => write!(f, "{position}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Diagnostic {}

/// An error of a front end. It is shared, since every value that is made from a poisoned one carries it.
pub type SourceError = Arc<Diagnostic>;

/// A value, or the first error on the way to it.
pub type Checked<T> = Result<T, SourceError>;

/// A copy of `text` that is never freed. Equal texts share one, so memory grows only with the distinct ones.
pub fn intern(text: &str) -> &'static str {
    interned(text)
}

/// The same behind a pointer of one word.
fn interned(text: &str) -> &'static &'static str {
    static KNOWN: Mutex<BTreeMap<&str, &&str>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock();
    known.get(text).copied().unwrap_or_else(|| {
        let copy = &*Box::leak(Box::new(&*String::from(text).leak()));
        known.insert(copy, copy);
        copy
    })
}

/// The place in the user's source that recorded something.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Site(Origin);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Rust(&'static Location<'static>),
    Foreign { file: &'static &'static str, line: u32, column: u32 },
}

impl Site {
    /// The place of the call, through any `#[track_caller]` functions.
    #[track_caller]
    #[inline]
    pub fn caller() -> Self {
        Self(Origin::Rust(Location::caller()))
    }

    /// A place in any file, with its line and column counted from 1. The file's name is [interned](intern).
    pub fn new(file: &str, line: u32, column: u32) -> Self {
        Self(Origin::Foreign { file: interned(file), line, column })
    }

    /// Another place in the same file.
    #[must_use]
    pub fn moved_to(self, line: u32, column: u32) -> Self {
        match self.0 {
            Origin::Rust(location) => Self::new(location.file(), line, column),
            Origin::Foreign { file, .. } => Self(Origin::Foreign { file, line, column }),
        }
    }

    #[inline]
    fn parts(self) -> (&'static str, u32, u32) {
        match self.0 {
            Origin::Rust(location) => (location.file(), location.line(), location.column()),
            Origin::Foreign { file, line, column } => (file, line, column),
        }
    }

    /// Its file, line and column.
    #[doc(hidden)]
    pub fn position(self) -> Position {
        let (file, line, column) = self.parts();
        Position { file: file.into(), line, column }
    }

    /// An error at this place.
    #[doc(hidden)]
    pub fn error(self, message: impl Into<String>) -> SourceError {
        Arc::new(Diagnostic { position: Some(self.position()), message: message.into() })
    }
}

impl PartialEq for Site {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        matches!((self.0, other.0), (Origin::Rust(own), Origin::Rust(other)) if std::ptr::eq(own, other))
            || self.0 == other.0
    }
}

impl std::hash::Hash for Site {
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

impl Serialize for Site {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.parts().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Site {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (file, line, column): (&str, _, _) = Deserialize::deserialize(deserializer)?;
        Ok(Self::new(file, line, column))
    }
}
