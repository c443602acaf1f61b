//! What the host's mounts mean for a path: its other names, and the automounts below it.

use std::path::{Path, PathBuf};

use super::paths::rebased;
use crate::sys::mount_table::Mount;

/// The points of autofs's direct maps on which nothing is mounted yet.
pub fn idle_triggers(table: &[Mount]) -> impl Iterator<Item = &Path> {
    let is_alone = |point: &&Path| table.iter().filter(|mount| mount.point == *point).count() == 1;
    table.iter().filter(|mount| mount.is_trigger).map(|mount| &*mount.point).filter(is_alone)
}

/// Two places that show the same directory or file, because one file system is mounted twice.
#[derive(Debug, PartialEq, Eq)]
pub struct Alias {
    pub path: PathBuf,
    pub other: PathBuf,
}

/// The other names of `top` and of what lies below it.
pub fn aliases(table: &[Mount], top: &Path) -> Vec<Alias> {
    let above = table.iter().filter(|mount| top.starts_with(&mount.point));
    let holder = above.max_by_key(|mount| mount.point.as_os_str().len());
    let below = table.iter().filter(|mount| mount.point != top && mount.point.starts_with(top));
    let parts = holder.map(|mount| (mount, top)).into_iter();
    let mut aliases = Vec::new();
    for (mount, path) in parts.chain(below.map(|mount| (mount, mount.point.as_path()))) {
        let Some(inner) = rebased(path, &mount.point, &mount.root) else { continue };
        for twin in table.iter().filter(|twin| twin.device == mount.device) {
            let alias = match rebased(&inner, &twin.root, &twin.point) {
                Some(other) => Some(Alias { path: path.into(), other }),
                None => rebased(&twin.root, &inner, path)
                    .map(|path| Alias { path, other: twin.point.clone() }),
            };
            aliases.extend(alias.filter(|alias| alias.path != alias.other));
        }
    }
    aliases
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mount_table::parse;

    #[test]
    fn a_bind_mount_is_an_alias_in_both_directions() {
        let table = parse(
            b"1 0 8:1 / / rw - ext4 a rw\n\
              2 1 0:9 / /gpfs rw - gpfs b rw\n\
              3 1 0:9 /user\\040homes /home rw - gpfs b rw\n",
        );
        let alias = |path: &str, other: &str| [Alias { path: path.into(), other: other.into() }];
        assert_eq!(aliases(&table, "/gpfs".as_ref()), alias("/gpfs/user homes", "/home"));
        assert_eq!(aliases(&table, "/home/me".as_ref()), alias("/home/me", "/gpfs/user homes/me"));
        assert_eq!(aliases(&table, "/usr".as_ref()), []);
    }
}
