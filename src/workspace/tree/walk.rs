//! Brings the remembered directories up to date, and collects what they hold.

use std::{
    collections::HashSet,
    ffi::OsStr,
    io,
    mem::{MaybeUninit, take},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, FileType, RawDir, fstat, statat},
    io::Errno,
};
use serde_bytes::ByteBuf;

use super::{
    directory::{Directory, Visit},
    ignore_rules::{Lines, NewRules, RulesInForce},
    names::Names,
    stamp::Stamp,
};
use crate::sys::dir::Dir;

const MAX_DEPTH: usize = 200;
const MAX_IGNORE_FILE: u64 = 1 << 18;
/// The shallow look at an ignored directory. Two levels reach `.claude/worktrees/NAME`.
const SHALLOW: Reach = Reach::Shallow { levels: 2, directories: 256 };
/// An ignored directory with more entries than this is not listed.
const MAX_SHALLOW_ENTRIES: usize = 1024;
/// These hold other people's packages. They are not entered if any rule ignores them, a jail's too,
/// or if they lie in no repository.
const PACKAGES: [&[u8]; 3] = [b"node_modules", b"site-packages", b"__pycache__"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    /// Relative to the root.
    pub path: PathBuf,
    pub kind: FileType,
}

/// Where one search stops.
#[derive(Clone, Copy)]
pub struct Limits {
    pub directories: usize,
    pub time: Duration,
}

#[derive(Default)]
pub struct Outcome {
    pub found: Vec<Found>,
    pub closed: Vec<PathBuf>,
    /// The first directory that was left out, and why.
    pub gap: Option<(PathBuf, String)>,
    pub has_changed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Whole,
    /// How much further the search may go below this directory.
    Shallow {
        levels: usize,
        directories: usize,
    },
}

/// What a directory inherits from those above it.
#[derive(Clone, Copy)]
struct Place<'a> {
    reach: Reach,
    depth: usize,
    is_in_repository: bool,
    rules: Option<&'a RulesInForce<'a>>,
}

pub struct Walk<'a> {
    root: &'a Dir,
    names: &'a Names,
    skipped: &'a HashSet<Vec<u8>>,
    new_rules: NewRules,
    directories_left: usize,
    deadline: Instant,
    /// The directory at hand, relative to the root.
    path: Vec<u8>,
    buffer: Vec<MaybeUninit<u8>>,
    outcome: Outcome,
}

impl<'a> Walk<'a> {
    pub fn new(
        root: &'a Dir,
        names: &'a Names,
        skipped: &'a HashSet<Vec<u8>>,
        new_rules: NewRules,
        limits: Limits,
    ) -> Self {
        Self {
            root,
            names,
            skipped,
            new_rules,
            directories_left: limits.directories,
            deadline: Instant::now() + limits.time,
            path: Vec::new(),
            buffer: vec![MaybeUninit::uninit(); 32 << 10],
            outcome: Outcome::default(),
        }
    }

    pub fn run(mut self, top: &mut Directory, is_in_repository: bool) -> Outcome {
        self.visit(top, Place { reach: Reach::Whole, depth: 0, is_in_repository, rules: None });
        self.outcome.found.sort_by(|one, other| one.path.cmp(&other.path));
        self.outcome
    }

    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    fn visit(&mut self, dir: &mut Directory, mut place: Place) {
        // Past a limit the search still returns to what it found before, so that filling the tree
        // uncovers nothing.
        if let Some(limit) = self.limit_reached(place.depth) {
            self.note_gap(limit.into());
            if !dir.leads_to_find {
                return;
            }
        }
        if !self.is_unchanged(dir, place.reach)
            && let Err(error) = self.list(dir, place.reach)
        {
            return self.note_failure(dir, place.reach, &error);
        }
        if dir.is_repository() {
            place = Place { reach: Reach::Whole, is_in_repository: true, rules: None, ..place };
        }
        dir.visit = if place.reach == Reach::Whole { Visit::Whole } else { Visit::Shallow };
        for (name, mode) in &dir.found {
            let path = self.path().join(OsStr::from_bytes(name));
            self.outcome.found.push(Found { path, kind: FileType::from_raw_mode(*mode) });
        }
        self.update_rules(dir, place);
        let own = dir.rules.as_deref();
        let own = own.map(|rules| RulesInForce::new(rules, self.path.len(), place.rules));
        let place = Place { depth: place.depth + 1, rules: own.as_ref().or(place.rules), ..place };
        let (length, count) = (self.path.len(), dir.children.len());
        for child in &mut dir.children {
            if length > 0 {
                self.path.push(b'/');
            }
            self.path.extend_from_slice(&child.name);
            child.visit = Visit::None;
            if let Some(reach) = self.reach_of(child, place, count) {
                self.visit(child, Place { reach, ..place });
            }
            self.path.truncate(length);
        }
        dir.leads_to_find =
            !dir.found.is_empty() || dir.children.iter().any(|child| child.leads_to_find);
    }

    fn limit_reached(&mut self, depth: usize) -> Option<&'static str> {
        self.directories_left = self.directories_left.saturating_sub(1);
        if depth > MAX_DEPTH {
            Some("it lies too deep")
        } else if self.directories_left == 0 {
            Some("there are too many directories")
        } else if Instant::now() > self.deadline {
            Some("the search took too long")
        } else {
            None
        }
    }

    /// How far to search a child, which is one of `count`. `None` leaves it out.
    fn reach_of(&mut self, child: &mut Directory, place: Place, count: usize) -> Option<Reach> {
        if !self.skipped.is_empty() && self.skipped.contains(&self.path) {
            return None;
        }
        let is_packages = PACKAGES.contains(&child.name.as_slice());
        let reach = match place.reach {
            Reach::Whole => match (self.is_ignored(child, place, is_packages), is_packages) {
                (false, false) => Some(Reach::Whole),
                (false, true) => place.is_in_repository.then_some(Reach::Whole),
                (true, false) => Some(SHALLOW),
                (true, true) => None,
            },
            Reach::Shallow { levels, directories } => (levels > 0
                && count <= directories
                && !is_packages)
                .then(|| Reach::Shallow { levels: levels - 1, directories: directories / count }),
        };
        reach.or(child.leads_to_find.then_some(Reach::Shallow { levels: 0, directories: 0 }))
    }

    fn is_ignored(&mut self, child: &mut Directory, place: Place, is_packages: bool) -> bool {
        *child.is_ignored.get_or_insert_with(|| {
            self.outcome.has_changed = true;
            place.rules.is_some_and(|rules| {
                rules.ignores(&self.path, Lines::All)
                    && (is_packages || rules.ignores(&self.path, Lines::Trusted))
            })
        })
    }

    fn update_rules(&mut self, dir: &mut Directory, place: Place) {
        let files =
            [(dir.is_repository(), ".git/info/exclude"), (dir.has_ignore_file, ".gitignore")];
        let mut text = String::new();
        for (_, name) in files.iter().filter(|(exists, _)| *exists && place.is_in_repository) {
            // A file that cannot be read ignores nothing.
            if let Ok(bytes) = self.root.read(&self.path().join(name), MAX_IGNORE_FILE) {
                text += String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}');
                text.push('\n');
            }
        }
        if (dir.rules.is_some() || !text.is_empty())
            && dir.rules.get_or_insert_default().update(text, self.new_rules)
        {
            dir.forget_verdicts();
            self.outcome.has_changed = true;
        }
    }

    /// The directories above were just checked, so no link is on the way unless a jail races us.
    /// Then the inode differs, and the listing that follows refuses the link.
    fn is_unchanged(&self, dir: &Directory, reach: Reach) -> bool {
        let Some(stamp) = dir.stamp.filter(|_| !dir.is_unlisted || reach != Reach::Whole) else {
            return false;
        };
        let stat = if stamp.needs_open {
            self.root.listable(self.path()).ok().and_then(|fd| fstat(fd).ok())
        } else {
            statat(self.root, self.path(), AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH).ok()
        };
        stat.is_some_and(|stat| stamp.matches(&stat))
    }

    fn list(&mut self, dir: &mut Directory, reach: Reach) -> io::Result<()> {
        let fd = self.root.listable(self.path())?;
        let stamp = Stamp::before_listing(&fd);
        let is_bounded = reach != Reach::Whole && !dir.leads_to_find;
        let listing = self.read(&fd, if is_bounded { MAX_SHALLOW_ENTRIES } else { usize::MAX })?;
        dir.is_unlisted = listing.is_none();
        let Listing { found, mut directories, has_ignore_file } = listing.unwrap_or_default();
        directories.sort();
        directories.dedup();
        let mut known = take(&mut dir.children).into_iter().peekable();
        for name in directories {
            while known.next_if(|child| child.name < name).is_some() {}
            let child = known.next_if(|child| child.name == name);
            dir.children.push(child.unwrap_or(Directory { name, ..Directory::default() }));
        }
        let was_repository = dir.is_repository();
        (dir.stamp, dir.found, dir.has_ignore_file) = (stamp, found, has_ignore_file);
        if dir.is_repository() != was_repository {
            dir.forget_verdicts();
        }
        self.outcome.has_changed = true;
        Ok(())
    }

    /// `None` if the directory has more than `limit` entries.
    fn read(&mut self, dir: &OwnedFd, limit: usize) -> io::Result<Option<Listing>> {
        let (mut listing, mut count) = (Listing::default(), 0);
        let mut entries = RawDir::new(dir, &mut self.buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            count += 1;
            if count > limit {
                return Ok(None);
            }
            let kind = match entry.file_type() {
                _ if name == b"." || name == b".." => continue,
                // Some file systems do not tell the kind in a listing.
                FileType::Unknown => match statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => continue,
                    stat => FileType::from_raw_mode(stat?.st_mode),
                },
                kind => kind,
            };
            if self.names.contains(name) {
                listing.found.push((ByteBuf::from(name), kind.as_raw_mode()));
            }
            if kind == FileType::Directory && name != b".git" {
                listing.directories.push(ByteBuf::from(name));
            }
            listing.has_ignore_file |= name == b".gitignore";
        }
        Ok(Some(listing))
    }

    fn note_failure(&mut self, dir: &mut Directory, reach: Reach, error: &io::Error) {
        dir.stamp = None;
        match Errno::from_io_error(error) {
            // It was removed or replaced since its parent was listed.
            Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            _ if reach != Reach::Whole && !dir.leads_to_find => {}
            Some(Errno::ACCESS) => self.outcome.closed.push(self.path().into()),
            _ => self.note_gap(format!("it cannot be listed: {error}")),
        }
    }

    fn note_gap(&mut self, cause: String) {
        if self.outcome.gap.is_none() {
            self.outcome.gap = Some((self.path().into(), cause));
        }
    }
}

#[derive(Default)]
struct Listing {
    found: Vec<(ByteBuf, u32)>,
    directories: Vec<ByteBuf>,
    has_ignore_file: bool,
}
