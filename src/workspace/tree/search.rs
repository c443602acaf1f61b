//! A finished search, and how one is started, repeated and saved.

use std::{
    collections::{HashSet, VecDeque},
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use super::{
    cache::Cache,
    directory::Visit,
    ignore_rules::NewRules,
    names::Names,
    walk::{Found, Limits, Walk},
};
use crate::{
    state::Storage,
    sys::dir::Dir,
    text::{escaped, quoted, say},
};

const LIMITS: Limits = Limits { directories: 500_000, time: Duration::from_secs(20) };

pub struct Request<'a> {
    /// A real path.
    pub root: &'a Path,
    pub state_dir: &'a Path,
    pub storage: &'a Storage,
    /// File names to report besides `.git` and those of `.env` files. `*` stands for any run of
    /// characters.
    pub names: &'a [&'a str],
    /// Directories that are not entered, by their real paths.
    pub skipped: Vec<PathBuf>,
    pub new_rules: NewRules,
}

/// What stays the same from one search of a root to the next.
struct Subject {
    dir: Dir,
    names: Names,
    skipped: HashSet<Vec<u8>>,
    is_in_repository: bool,
    limits: Limits,
    state_dir: PathBuf,
    /// Relative to the state directory.
    cache_file: PathBuf,
}

#[derive(Clone)]
pub struct Tree {
    /// The root's path at the first search. Later ones find it by its descriptor.
    pub root: PathBuf,
    /// In the order of their paths.
    pub found: Vec<Found>,
    /// The directories whose permissions keep us from listing them, relative to the root.
    pub closed: Vec<PathBuf>,
    gap: Option<(PathBuf, String)>,
    has_changed: bool,
    subject: Arc<Subject>,
    cache: Arc<Cache>,
}

impl Tree {
    /// Searches with the help of the cache, and writes nothing.
    pub fn search(request: &Request) -> io::Result<Self> {
        Self::search_within(request, LIMITS)
    }

    pub(super) fn search_within(request: &Request, limits: Limits) -> io::Result<Self> {
        let &Request { root, state_dir, storage, .. } = request;
        let skipped = request.skipped.iter().filter_map(|path| path.strip_prefix(root).ok());
        let mut above = root.ancestors().skip(1);
        let subject = Subject {
            dir: Dir::real(root)?,
            names: Names::new(request.names),
            skipped: skipped.map(|path| path.as_os_str().as_bytes().into()).collect(),
            is_in_repository: above.any(|dir| dir.join(".git").symlink_metadata().is_ok()),
            limits,
            state_dir: state_dir.into(),
            cache_file: storage.search_cache(root),
        };
        let mut cache = Cache::load(state_dir, &subject.cache_file).unwrap_or_default();
        if cache.names != subject.names.all {
            cache.names = subject.names.all.clone();
            cache.top.forget_listings();
        }
        let new_rules = if cache.is_incomplete { NewRules::Untrusted } else { request.new_rules };
        Ok(Self::walk(root.into(), Arc::new(subject), cache, new_rules))
    }

    /// Searches once more, while a jail runs or after it. No ignore line that is new counts, now or
    /// in a later run, provided that the result is saved.
    pub fn again(&self) -> Self {
        let cache = Cache::clone(&self.cache);
        Self::walk(self.root.clone(), self.subject.clone(), cache, NewRules::Untrusted)
    }

    fn walk(root: PathBuf, subject: Arc<Subject>, mut cache: Cache, new_rules: NewRules) -> Self {
        let Subject { dir, names, skipped, limits, .. } = &*subject;
        let outcome = Walk::new(dir, names, skipped, new_rules, *limits)
            .run(&mut cache.top, subject.is_in_repository);
        // Only a search that follows a jail has its edits to see.
        let is_incomplete = outcome.gap.is_some() && new_rules == NewRules::Untrusted;
        let has_changed = outcome.has_changed || is_incomplete != cache.is_incomplete;
        cache.is_incomplete = is_incomplete;
        let (found, closed, gap) = (outcome.found, outcome.closed, outcome.gap);
        Self { root, found, closed, gap, has_changed, subject, cache: Arc::new(cache) }
    }

    /// Keeps the result for the next run.
    pub fn save(&self) {
        let Subject { state_dir, cache_file, .. } = &*self.subject;
        if self.has_changed
            && let Err(error) = self.cache.save(state_dir, cache_file)
        {
            say(format_args!(
                "cannot save {} ({error}), so the next run trusts the ignore rules as they stand; check this run's changes to them",
                escaped(&state_dir.join(cache_file))
            ));
        }
    }

    pub fn dir(&self) -> &Dir {
        &self.subject.dir
    }

    /// What to tell the user if the search was cut short.
    pub fn warning(&self) -> Option<String> {
        let (dir, cause) = self.gap.as_ref()?;
        let top = self.root.join(dir.iter().next().unwrap_or_default());
        Some(format!(
            "the search of {} was cut short at {}, as {cause}; .env files from there on may NOT be masked, nor other files guarded\n\
             have git ignore what is large, or leave it out, as with --hide {}",
            escaped(&self.root),
            escaped(dir),
            quoted(&top),
        ))
    }

    /// The directories that were searched whole or lead to a find, relative to the root. The
    /// shallowest come first.
    pub fn directories(&self) -> impl Iterator<Item = PathBuf> {
        let mut pending = VecDeque::from([(PathBuf::new(), &self.cache.top)]);
        std::iter::from_fn(move || {
            let (path, dir) = pending.pop_front()?;
            for child in &dir.children {
                if child.visit == Visit::Whole
                    || (child.visit == Visit::Shallow && child.leads_to_find)
                {
                    pending.push_back((path.join(OsStr::from_bytes(&child.name)), child));
                }
            }
            Some(path)
        })
    }
}
