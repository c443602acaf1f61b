//! A map from paths that compares plain bytes.
//!
//! Comparing two paths parses both, which would be a third of the time spent on planning.

use std::{
    collections::BTreeMap,
    ops::Bound,
    path::{Path, PathBuf},
};

/// Stands before each name in a key. As the lowest byte, it sorts a directory's entries together.
const SEPARATOR: u8 = 0;

#[derive(Clone, Debug)]
pub struct PathTree<V>(BTreeMap<Vec<u8>, (PathBuf, V)>);

fn key(path: &Path) -> Vec<u8> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let mut key = Vec::with_capacity(bytes.len() + 1);
    key.extend((!path.has_root()).then_some(b'.'));
    for name in bytes.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.'])) {
        key.push(SEPARATOR);
        for &byte in name {
            // TOML can spell a NUL, which must not pass for a separator.
            if byte <= 1 { key.extend([1, byte + 1]) } else { key.push(byte) }
        }
    }
    key
}

impl<V> Default for PathTree<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V> PathTree<V> {
    pub fn insert(&mut self, path: PathBuf, value: V) {
        self.0.insert(key(&path), (path, value));
    }

    pub fn remove(&mut self, path: &Path) {
        self.0.remove(&key(path));
    }

    pub fn get(&self, path: &Path) -> Option<&V> {
        self.0.get(&key(path)).map(|(_, value)| value)
    }

    pub fn get_or_default(&mut self, path: &Path) -> &mut V
    where
        V: Default,
    {
        &mut self.0.entry(key(path)).or_insert_with(|| (path.into(), V::default())).1
    }

    /// Each parent comes before what is below it.
    pub fn iter(&self) -> impl Iterator<Item = (&Path, &V)> {
        self.0.values().map(|(path, value)| (path.as_path(), value))
    }

    /// The entries at `top` and below it.
    pub fn below(&self, top: &Path) -> impl Iterator<Item = (&Path, &V)> + use<'_, V> {
        let first = key(top);
        let end = [&first[..], &[SEPARATOR + 1]].concat();
        let range = self.0.range((Bound::Included(first), Bound::Excluded(end)));
        range.map(|(_, (path, value))| (path.as_path(), value))
    }

    /// The entries at `path` and above it, the deepest first.
    pub fn over(&self, path: &Path) -> impl Iterator<Item = (&Path, &V)> + use<'_, V> {
        let key = key(path);
        let ends = (0..=key.len()).rev();
        ends.filter_map(move |end| {
            let is_whole = key.get(end).is_none_or(|&next| next == SEPARATOR);
            let (path, value) = is_whole.then(|| self.0.get(&key[..end]))??;
            Some((path.as_path(), value))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PATH: &str = r"/(a|b|-|/|/\./|\x00|\x01|\.b){0,6}";

    proptest! {
        #[test]
        fn it_agrees_with_a_map_of_paths(paths in prop::collection::vec(PATH, 0..12), asked in PATH) {
            let (mut tree, mut model, asked) = (PathTree::default(), BTreeMap::new(), Path::new(&asked));
            for (index, path) in paths.iter().enumerate() {
                tree.insert(path.into(), index);
                model.insert(Path::new(path), index);
            }
            let all = || model.iter().map(|(path, index)| (*path, index));
            prop_assert!(tree.iter().eq(all()));
            prop_assert!(tree.below(asked).eq(all().filter(|(path, _)| path.starts_with(asked))));
            prop_assert!(tree.over(asked).eq(all().rev().filter(|(path, _)| asked.starts_with(path))));
        }
    }
}
