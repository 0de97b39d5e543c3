//! A launch without its tensors, which the tuner runs on copies of them.

use sateen_runtime::encoding::blake3::Hasher;

use super::launch::{Invocation, kinds};
use super::recording::Site;
use crate::runtime::Stream;
use crate::{Array, Compiler, Result};

pub(crate) struct Detached {
    invocation: Invocation,
    /// What takes the blame for mistakes.
    site: Site,
}

impl Detached {
    pub(super) fn new(invocation: Invocation, site: Site) -> Self {
        Self { invocation, site }
    }

    pub fn name(&self) -> &'static str {
        self.invocation.name
    }

    /// Feeds `hasher` its code for these arrays on `target`, with its grid and scalars.
    pub fn hash(&self, arrays: &[(Array, bool)], target: &str, hasher: &mut Hasher) -> Result<()> {
        let recording = self.invocation.record(self.site, self.invocation.signature(kinds(arrays)), target)?;
        hasher.update(format!("{recording:?}{:?}", self.invocation.words()).as_bytes());
        Ok(())
    }

    /// Runs it on these arrays, each with whether it is written.
    pub fn run(&self, arrays: &[(Array, bool)], stream: &Stream, compiler: &Compiler) -> Result<()> {
        self.invocation.run(self.site, arrays, Some(stream), Some(compiler))
    }
}
