//! Which ignored directories a checkpoint leaves out: those that a tool can rebuild, and big ones.
//! The files that git tracks in them are covered all the same.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use ignore::gitignore::Gitignore;
use rustix::fs::FileType;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::{ByteBuf, Bytes};

use super::source::Source;
use crate::{
    sys::{self, dir::Dir},
    workspace::{objects::Repository, tree::compile_ignore_rules},
};

/// Directories that only tools write.
const REBUILDABLE: [&str; 16] = [
    "node_modules",
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".nox",
    ".gradle",
    ".next",
    ".nuxt",
    ".parcel-cache",
    ".svelte-kit",
    ".turbo",
    ".pixi",
    ".zig-cache",
    ".stack-work",
];
/// Files by which a cache, a virtual environment, a conda environment or a build directory is known.
const MARKERS: [&str; 4] = ["CACHEDIR.TAG", "pyvenv.cfg", "conda-meta", "CMakeCache.txt"];
/// Another ignored directory is covered if it has no more entries than this, and its files that
/// are small enough to keep take no more than this many times `max_file`.
const SMALL_TREE_ENTRIES: usize = 2000;
const SMALL_TREE_FILES: u64 = 5;

pub fn is_rebuildable(dir: &Dir, name: &OsStr) -> bool {
    REBUILDABLE.iter().any(|known| name == *known)
        || MARKERS.iter().any(|marker| dir.stat(marker.as_ref()).is_ok())
}

pub fn is_small_tree(top: &Dir, max_file: u64) -> bool {
    let (mut count, mut size) = (0, 0u64);
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let Ok(dir) = top.dir(&path) else { continue };
        if path.file_name().is_some_and(|name| is_rebuildable(&dir, name)) {
            continue;
        }
        for (name, _) in dir.entries().into_iter().flatten().map_while(Result::ok) {
            count += 1;
            match dir.stat(name.as_ref()) {
                Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_dir() => {
                    pending.push(path.join(name))
                }
                Ok(stat) if stat.st_size as u64 <= max_file => size += stat.st_size as u64,
                _ => {}
            }
            if count > SMALL_TREE_ENTRIES || size > max_file.saturating_mul(SMALL_TREE_FILES) {
                return false;
            }
        }
    }
    true
}

/// The files that the repositories track at or below `paths`.
pub fn tracked(source: &Source, repositories: &[PathBuf], paths: &[&Path]) -> BTreeSet<PathBuf> {
    let is_shown = |path: &Path| {
        source.common_git.iter().chain([&source.root]).any(|top| path.starts_with(top))
    };
    let mut tracked = BTreeSet::new();
    for top in repositories {
        let wanted = Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix(top).ok()));
        if !wanted.is_empty()
            && let Some(repository) = Repository::at(&source.root.join(top), &is_shown)
        {
            let found = repository.tracked(&wanted).unwrap_or_default().into_keys();
            // The index is hostile, and may hold any path.
            let is_plain = |path: &PathBuf| {
                let mut names = path.as_os_str().as_bytes().split(|&byte| byte == b'/');
                names.all(|name| !matches!(name, b"" | b"." | b".."))
            };
            tracked.extend(found.filter(is_plain).map(|path| top.join(path)));
        }
    }
    tracked
}

/// git's ignore rules for each directory that has some. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct IgnoreRules(Arc<Mutex<HashMap<ByteBuf, Arc<DirectoryRules>>>>);

#[derive(Debug, Deserialize, Serialize)]
struct DirectoryRules {
    text: String,
    /// Whether this is the top of a repository, where the rules from above end.
    is_top: bool,
    #[serde(skip)]
    matcher: OnceLock<Gitignore>,
}

impl IgnoreRules {
    pub fn add(&self, dir: &Path, text: String, is_top: bool) {
        let rules = DirectoryRules { text, is_top, matcher: OnceLock::new() };
        sys::lock(&self.0).insert(ByteBuf::from(dir.as_os_str().as_bytes()), rules.into());
    }

    fn of(&self, dir: &Path) -> Option<Arc<DirectoryRules>> {
        sys::lock(&self.0).get(Bytes::new(dir.as_os_str().as_bytes())).cloned()
    }

    pub fn is_repository(&self, dir: &Path) -> bool {
        self.of(dir).is_some_and(|rules| rules.is_top)
    }

    /// Whether a directory ignores all of itself, as a virtual environment does.
    pub fn ignores_itself(&self, dir: &Path) -> bool {
        self.of(dir).is_some_and(|rules| {
            let mut lines =
                rules.text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
            !rules.is_top && lines.next() == Some("*") && lines.next().is_none()
        })
    }

    /// Whether a rule matches `path`, or a directory that it lies in.
    pub fn ignores_within(&self, path: &Path, is_dir: bool) -> bool {
        self.ignores(path, is_dir) || path.ancestors().skip(1).any(|dir| self.ignores(dir, true))
    }

    /// Whether a rule matches `path` itself.
    pub fn ignores(&self, path: &Path, is_dir: bool) -> bool {
        for dir in path.ancestors().skip(1) {
            let (Some(rules), Ok(below)) = (self.of(dir), path.strip_prefix(dir)) else { continue };
            let matcher = rules.matcher.get_or_init(|| compile_ignore_rules(rules.text.lines()));
            match matcher.matched(below, is_dir) {
                ignore::Match::None if !rules.is_top => {}
                decided => return decided.is_ignore(),
            }
        }
        false
    }
}

impl Serialize for IgnoreRules {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rules = sys::lock(&self.0);
        // Sorted, so that the same rules are the same content.
        BTreeMap::from_iter(rules.iter()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for IgnoreRules {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Arc::new(Mutex::new(HashMap::deserialize(deserializer)?))))
    }
}
