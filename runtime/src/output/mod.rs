//! The files that a command or an export writes.
//!
//! An output is claimed before the work, and refused if it is an input, another output, or a file of another kind. It
//! is written under a temporary name, so that the outputs appear together or not at all.

mod kind;
mod unfinished;

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::kind::Kind;
use self::unfinished::Unfinished;
pub use self::unfinished::remove_unfinished;

/// Why an output cannot be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub struct Error {
    /// The user's name for it.
    pub path: PathBuf,
    /// Of the kind `AlreadyExists` if writing it would destroy something.
    pub cause: io::Error,
}

type Result<T> = std::result::Result<T, Error>;

impl From<Error> for crate::Error {
    fn from(Error { path, cause }: Error) -> Self {
        Self::File { path, cause }
    }
}

/// What all the names of one file share.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Inode(u64, u64),
    /// The absolute name of one that does not exist yet.
    New(PathBuf),
}

impl Identity {
    fn of(metadata: &Metadata) -> Self {
        Self::Inode(metadata.dev(), metadata.ino())
    }
}

/// Where a path leads, through all its links.
enum Destination {
    /// One of the process's descriptors, such as `/dev/stdout`. Opening it anew would lose its position.
    Descriptor(RawFd),
    /// A pipe or a device, which a rename would replace.
    Stream,
    /// A regular file, which need not exist.
    File(PathBuf),
}

/// A temporary file, and what it becomes.
struct Staged {
    temporary: Unfinished,
    destination: PathBuf,
    /// The user's name for the destination.
    path: PathBuf,
}

/// The inputs and outputs of one command. Dropped without [`Outputs::commit`], it leaves nothing behind.
#[derive(Default)]
pub struct Outputs {
    inputs: HashMap<Identity, PathBuf>,
    claimed: HashMap<Identity, PathBuf>,
    staged: Vec<Staged>,
    /// The folders that were made, innermost first. They are dropped after the files in them.
    folders: Vec<Unfinished>,
}

impl Outputs {
    /// Keeps every later output off this file, if it is one.
    pub fn protect(&mut self, input: &Path) {
        if let Some(metadata) = fs::metadata(input).ok().filter(Metadata::is_file) {
            self.inputs.entry(Identity::of(&metadata)).or_insert_with(|| input.into());
        }
    }

    /// Makes a folder and those above it.
    pub fn folder(&mut self, path: &Path) -> Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|folder| folder.symlink_metadata().is_err()).collect();
        for folder in missing.into_iter().rev() {
            // A name such as `new/..` exists once the folder before it does.
            if fs::create_dir(folder).is_ok() {
                self.folders.insert(0, Unfinished::new(folder));
            }
        }
        fs::create_dir_all(path).map_err(cannot_write(path))
    }

    /// Checks that `path` can be written, and that nothing would be lost by it.
    pub fn claim(&mut self, path: &Path, kind: Kind) -> Result<()> {
        self.try_claim(path, kind).map_err(cannot_write(path))
    }

    fn try_claim(&mut self, path: &Path, kind: Kind) -> io::Result<()> {
        let refuse = |why: String| Err(io::Error::new(ErrorKind::AlreadyExists, why));
        let old = fs::metadata(path).ok();
        if let Some(input) = old.as_ref().and_then(|old| self.inputs.get(&Identity::of(old))) {
            return refuse(format!("it is the input {}", input.display()));
        }
        let Destination::File(file) = Destination::of(path)? else { return Ok(()) };
        let identity = old.as_ref().map_or_else(|| Identity::New(file.clone()), Identity::of);
        if let Some(other) = self.claimed.insert(identity, path.into()) {
            return refuse(format!("it is also the output {}", other.display()));
        }
        if old.is_none() {
            return check_writable(folder_of(&file));
        }
        let mut head = Vec::new();
        File::open(&file)?.take(kind::HEAD_BYTES).read_to_end(&mut head)?;
        if !kind.matches(&file, &head) {
            return refuse(format!("it exists and is not {}: remove it, or choose another name", kind.describe()));
        }
        check_writable(&file)
    }

    /// The names of the files in `folder` that are neither inputs nor outputs, in order.
    pub fn others_in(&self, folder: &Path) -> Vec<String> {
        let is_other = |file: &fs::DirEntry| {
            let identity = fs::metadata(file.path()).map(|metadata| Identity::of(&metadata));
            identity.is_ok_and(|it| !self.inputs.contains_key(&it) && !self.claimed.contains_key(&it))
        };
        let files = fs::read_dir(folder).into_iter().flatten().flatten().filter(is_other);
        let mut names: Vec<_> = files.map(|file| file.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    /// Where to write what is meant for the claimed `path`.
    pub fn stage(&mut self, path: &Path) -> Result<PathBuf> {
        self.try_stage(path).map_err(cannot_write(path))
    }

    fn try_stage(&mut self, path: &Path) -> io::Result<PathBuf> {
        let Destination::File(destination) = Destination::of(path)? else { return Ok(path.into()) };
        let temporary = match temporary_for(&destination) {
            // A file may be writable in a folder that is not.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied && destination.exists() => {
                return Ok(destination);
            }
            made => made?,
        };
        let name = temporary.path.clone();
        self.staged.push(Staged { temporary, destination, path: path.into() });
        Ok(name)
    }

    /// Writes the claimed `path`. A reader that has gone away, as `head` does, is no error.
    pub fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let file = Destination::of(path).and_then(|destination| match destination {
            Destination::Descriptor(descriptor) => duplicate(descriptor),
            Destination::Stream | Destination::File(_) => File::create(self.try_stage(path)?),
        });
        match file.and_then(|mut file| file.write_all(bytes)) {
            Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cannot_write(path)(cause)),
            _ => Ok(()),
        }
    }

    /// Gives each file that has been written its name.
    pub fn commit(&mut self) -> Result<()> {
        for Staged { temporary, destination, path } in self.staged.drain(..) {
            let moved = match fs::rename(&temporary.path, &destination) {
                // A file that is mounted, as into a container, can only be written in place.
                Err(cause) if cause.kind() == ErrorKind::ResourceBusy => {
                    fs::copy(&temporary.path, &destination).map(drop)
                }
                renamed => renamed,
            };
            let written = moved.and_then(|()| fs::metadata(&destination)).map_err(cannot_write(&path))?;
            self.claimed.insert(Identity::of(&written), path);
        }
        self.folders.drain(..).for_each(Unfinished::keep);
        Ok(())
    }
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error { path: path.into(), cause }
}

impl Destination {
    fn of(path: &Path) -> io::Result<Self> {
        let is_stream = match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => return Err(io::Error::new(ErrorKind::IsADirectory, "it is a folder")),
            Ok(metadata) => !metadata.is_file(),
            Err(cause) if cause.kind() == ErrorKind::NotFound && !path.as_os_str().as_bytes().ends_with(b"/") => false,
            Err(cause) => return Err(cause),
        };
        let descriptors = fs::canonicalize("/proc/self/fd").ok();
        let mut path = path.to_owned();
        // The links end, or `metadata` would have said so.
        loop {
            let name = path.file_name().ok_or(ErrorKind::InvalidFilename)?;
            let folder = fs::canonicalize(folder_of(&path))?;
            if descriptors.as_ref() == Some(&folder)
                && let Some(descriptor) = name.to_str().and_then(|name| name.parse().ok())
            {
                return Ok(Self::Descriptor(descriptor));
            }
            match fs::read_link(&path) {
                Ok(target) => path = folder.join(target),
                Err(_) if is_stream => return Ok(Self::Stream),
                Err(_) => return Ok(Self::File(folder.join(name))),
            }
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."))
}

fn check_writable(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    let status = unsafe { libc::faccessat(libc::AT_FDCWD, path.as_ptr(), libc::W_OK, libc::AT_EACCESS) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: it fails if the descriptor is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(copy) })
}

/// An empty file beside `destination`, with its mode and owner if it exists.
fn temporary_for(destination: &Path) -> io::Result<Unfinished> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let old = fs::metadata(destination).ok();
    let mode = old.as_ref().map_or(0o666, |old| old.mode() & 0o777);
    loop {
        let name = format!(".sateen-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let path = destination.with_file_name(name);
        let file = match File::options().write(true).create_new(true).mode(mode).open(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => continue,
            opened => opened?,
        };
        let temporary = Unfinished::new(&path);
        if let Some(old) = &old {
            // Only the administrator can give a file away, and some file systems have no modes.
            _ = fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
            _ = file.set_permissions(old.permissions());
        }
        return Ok(temporary);
    }
}
