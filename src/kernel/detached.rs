//! A launch without its tensors, which the tuner runs on copies of them.

use std::collections::BTreeSet;

use sateen_runtime::encoding::blake3::Hasher;

use super::launch::{Invocation, kinds};
use super::recording::{Site, position};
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

    /// Feeds `hasher` its code for these arrays on `target`, with its grid and its integer scalars. Where the source
    /// lies, and the floats that each launch may change, are left out.
    pub fn hash(&self, arrays: &[(Array, bool)], target: &str, hasher: &mut Hasher) -> Result<()> {
        let given = self.invocation.signature(kinds(arrays));
        let integers: Vec<_> = given.scalars.iter().filter(|it| !it.dtype.is_float()).map(|it| it.bits).collect();
        let recording = self.invocation.record(self.site, given, target)?;
        let sites = recording.body.descendants().into_iter().map(|step| step.site).chain([recording.site]);
        let sites: BTreeSet<_> = sites.collect();
        let unplaced = |text: String, site: Site| {
            text.replace(&format!("{site:?}"), "").replace(&format!("{}: ", position(site)), "")
        };
        hasher.update(sites.into_iter().fold(format!("{recording:?}{integers:?}"), unplaced).as_bytes());
        Ok(())
    }

    /// Runs it on these arrays, each with whether it is written.
    pub fn run(&self, arrays: &[(Array, bool)], stream: &Stream, compiler: &Compiler) -> Result<()> {
        self.invocation.run(self.site, arrays, Some(stream), Some(compiler))
    }
}
