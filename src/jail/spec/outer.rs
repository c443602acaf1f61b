//! The mounts that put a draft in its project's place, for the supervisor and the jail alike.

use std::path::PathBuf;

/// Both are real paths.
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
}

/// Each list is mounted in its order.
#[derive(Default)]
pub struct OuterMounts {
    /// The directories that `binds` cover, and in which later ones have their sources.
    pub covered: Vec<PathBuf>,
    /// Their sources are those of the host.
    pub binds: Vec<Bind>,
    /// The other names that the host's mounts give to the project. Their sources are what `binds` has put there.
    pub other_names: Vec<Bind>,
}
