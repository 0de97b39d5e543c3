//! Output files that appear all together or not at all.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

/// Files written under temporary names. Dropped without [`Outputs::commit`], it leaves nothing behind.
#[derive(Default)]
pub struct Outputs {
    /// Each temporary file and its destination.
    files: Vec<(TempPath, PathBuf)>,
    /// The folders that were made, innermost first.
    folders: Vec<PathBuf>,
}

impl Outputs {
    /// Makes a folder and those above it.
    pub fn folder(&mut self, path: &Path) -> Result<()> {
        self.folders.extend(path.ancestors().take_while(|folder| !folder.exists()).map(PathBuf::from));
        fs::create_dir_all(path).with_context(|| format!("cannot make the folder {}", path.display()))
    }

    /// Where to write what is meant for `path`.
    pub fn file(&mut self, path: &Path) -> Result<PathBuf> {
        ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
        // A rename would replace a link, a pipe or a device such as /dev/stdout instead of writing to it.
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Ok(path.into());
        }
        let mut builder = tempfile::Builder::new();
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        // The error would name the temporary file, which the user never asked for.
        let file = file.map_err(|cause| folder.metadata().err().unwrap_or_else(|| cause.kind().into()));
        let temporary = file.with_context(|| format!("cannot write {}", path.display()))?.into_temp_path();
        let name = temporary.to_path_buf();
        self.files.push((temporary, path.into()));
        Ok(name)
    }

    pub fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        fs::write(self.file(path)?, bytes).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives every file its name.
    pub fn commit(mut self) -> Result<()> {
        for (temporary, path) in self.files.drain(..) {
            temporary.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        self.folders.clear();
        Ok(())
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        self.files.clear();
        self.folders.iter().for_each(|folder| _ = fs::remove_dir(folder));
    }
}
