//! The former names of [`Taint`](super::taint::Taint) and its methods.

use std::path::{Path, PathBuf};

use super::paths::{Link, Resolved};
pub use super::taint::Taint as Reachable;

impl Reachable<'_> {
    pub fn holder(&self, path: &Path) -> Option<PathBuf> {
        self.writable_root(path)
    }

    pub fn was_project(&self, dir: &Path) -> bool {
        self.was_writable_root(dir)
    }

    pub fn planted<'r>(&self, resolved: &'r Resolved) -> Option<&'r Link> {
        self.untrusted_link(resolved)
    }
}

impl super::Host {
    pub fn packages(&self, taint: &Reachable) -> super::packages::Packages {
        super::packages::Packages::read(self, taint)
    }
}
