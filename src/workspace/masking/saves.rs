//! Judges a `.env` file that was saved while the jail runs.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::{
    env_files::{EnvFile, MAX_SIZE, lines, may_be_masked, path_in, repository_of, secret_lines},
    jail_writes::{JailWrites, Sample, Save},
};
use crate::{
    policy::{files::FileRules, secrets::holds_token},
    sys::read::read_bounded,
    text::{escaped, quoted},
    workspace::tree::Tree,
};

/// Each takes a mount.
const MAX_COVERS: usize = 1000;
/// Bounds the memory that a jail can make us use.
const MAX_SEEN_BYTES: usize = 16 << 20;
/// From this many on, the files that are gone are forgotten.
pub(super) const MAX_FILES: usize = 10_000;
const MAX_NAMED: usize = 10;
/// ext4, XFS and Btrfs count each page that a process dirties.
const COUNTING_FILE_SYSTEMS: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];

/// What the jail's init is asked to mount.
pub enum Mount<'a> {
    /// The masks from the start of the run, where they have fallen off.
    FirstMasks,
    /// The path is relative to the project.
    Mask { path: &'a Path, content: &'a [u8] },
}

pub type Cover = Box<dyn Fn(Mount) -> io::Result<()> + Send>;

/// What to tell the user at exit.
pub struct Report {
    /// Said even under `--quiet`.
    pub warnings: Vec<String>,
    pub notices: Vec<String>,
}

#[derive(Default)]
struct Known {
    /// The inode and the time of change when it was last judged.
    version: Option<(u64, i64, i64)>,
    last_read: Option<Sample>,
    is_masked: bool,
    /// The mask from the start of the run, while that is still the one in force.
    first_mask: Option<Vec<u8>>,
    /// Whether its pages may have been dirty since before the run.
    is_unflushed: bool,
}

pub struct Saves {
    tree: Tree,
    rules: FileRules,
    cover: Cover,
    pub writes: JailWrites,
    started: SystemTime,
    /// By path in the project.
    known: BTreeMap<PathBuf, Known>,
    /// The lines that the jail has been able to read, in any `.env` file.
    seen: HashSet<Vec<u8>>,
    seen_bytes: usize,
    covers: usize,
    masked: BTreeSet<PathBuf>,
    /// Files with secrets that the jail may have written.
    left: BTreeSet<PathBuf>,
    failures: BTreeSet<PathBuf>,
}

impl Saves {
    pub fn new(tree: Tree, rules: FileRules, files: &[EnvFile], init: u32, cover: Cover) -> Self {
        let mut saves = Self {
            tree,
            rules,
            cover,
            writes: JailWrites::new(init),
            started: SystemTime::now(),
            known: BTreeMap::new(),
            seen: HashSet::new(),
            seen_bytes: 0,
            covers: 0,
            masked: BTreeSet::new(),
            left: BTreeSet::new(),
            failures: BTreeSet::new(),
        };
        for file in files {
            saves.note_seen(file.mask.as_ref().unwrap_or(&file.content));
            let Ok(path) = file.path.strip_prefix(&saves.tree.root) else { continue };
            let (is_masked, first_mask) = (file.mask.is_some(), file.mask.clone());
            let known = Known { is_masked, first_mask, is_unflushed: true, ..Known::default() };
            saves.known.insert(path.into(), known);
        }
        saves
    }

    /// Whether the file is new, or has changed since it was last judged.
    pub fn has_changed(&self, path: &Path) -> bool {
        let stat = self.tree.dir().stat(path).ok();
        let version = stat.map(|stat| (stat.st_ino, stat.st_ctime, stat.st_ctime_nsec as i64));
        self.known.get(path).is_none_or(|known| known.version != version)
    }

    /// `path` is relative to the project.
    pub fn check(&mut self, path: &Path) {
        let real = self.tree.root.join(path);
        let stat = self.tree.dir().stat(path).ok().filter(|_| may_be_masked(&self.rules, &real));
        let Some(stat) = stat.filter(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFREG) else {
            return;
        };
        if self.known.len() >= MAX_FILES && !self.known.contains_key(path) {
            self.known.retain(|path, known| known.is_masked || self.tree.dir().stat(path).is_ok());
            self.left.retain(|path| self.known.contains_key(path));
        }
        let mut known = self.known.remove(path).unwrap_or_default();
        let before = known.version.replace((stat.st_ino, stat.st_ctime, stat.st_ctime_nsec as i64));
        // A file that was moved into place may have been written before the last reading.
        known.last_read.take_if(|_| before.is_none_or(|(inode, ..)| inode != stat.st_ino));
        let mut save = Save {
            time: self.started,
            length: 0,
            reached_disk: false,
            last_read: std::mem::replace(&mut known.last_read, self.writes.sample()),
        };
        let was_unflushed = std::mem::take(&mut known.is_unflushed);
        let read = self.tree.dir().file(path).and_then(|file| {
            save.reached_disk = !known.is_masked && flush(&file) && !was_unflushed;
            save.time = self.time_of_save(&file)?;
            read_bounded(file, MAX_SIZE)
        });
        if let Some(file) = EnvFile::judge(real, path.file_name().unwrap_or_default(), read) {
            // The jail cannot write a masked file, so its next version is the user's too.
            known.is_masked = known.is_masked || self.needs_mask(path, &file, save);
            let shown = file.mask.filter(|_| known.is_masked).unwrap_or(file.content);
            self.note_seen(&shown);
            known.first_mask.take_if(|first| *first != shown);
            if known.first_mask.is_some() {
                self.mount(path, Mount::FirstMasks);
            } else if known.is_masked {
                self.mount(path, Mount::Mask { path, content: &shown });
            }
        }
        self.known.insert(path.into(), known);
    }

    fn needs_mask(&mut self, path: &Path, file: &EnvFile, save: Save) -> bool {
        let Some(mask) = &file.mask else {
            self.left.remove(path);
            return false;
        };
        let mut secrets = secret_lines(&file.content, mask);
        secrets.retain(|line| !self.seen.contains(*line));
        let is_read = !file.content.is_empty();
        if is_read && (secrets.is_empty() || self.is_staged(file)) {
            return false;
        }
        let length = secrets.iter().map(|line| line.len()).sum();
        // A jail has no real token to write, so one is masked whoever saved it.
        let is_own = !secrets.iter().any(|line| holds_token(line))
            && self.writes.could_have_made(&Save { length, ..save });
        if is_own {
            self.left.insert(path.into());
        } else {
            self.left.remove(path);
            self.masked.insert(path.into());
        }
        !is_own
    }

    /// Whether git has this version, as after a checkout on either side of the jail.
    fn is_staged(&self, file: &EnvFile) -> bool {
        let Some(repository) = repository_of(&self.rules, &file.path) else { return false };
        // git writes the index after the files.
        let lock = repository.git_dir.join("index.lock");
        for _ in (0..200).take_while(|_| lock.symlink_metadata().is_ok()) {
            sleep(Duration::from_millis(5));
        }
        let path = path_in(&repository, file);
        let staged = repository.staged(&[path]).unwrap_or_default();
        staged.get(path).is_some_and(|id| id.is_blob_of(&file.content))
    }

    /// When the content was written or, if that was before the run, moved into place.
    fn time_of_save(&self, file: &File) -> io::Result<SystemTime> {
        let found = file.metadata()?;
        let changed = Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
        let (changed, modified) = (UNIX_EPOCH + changed, found.modified()?);
        Ok(if (self.started..changed).contains(&modified) { modified } else { changed })
    }

    fn note_seen(&mut self, content: &[u8]) {
        for line in lines(content) {
            if self.seen_bytes < MAX_SEEN_BYTES && self.seen.insert(line.into()) {
                self.seen_bytes += line.len() + size_of::<Vec<u8>>();
            }
        }
    }

    fn mount(&mut self, path: &Path, mount: Mount) {
        let is_new = matches!(mount, Mount::Mask { .. });
        self.covers += usize::from(is_new);
        if (is_new && self.covers > MAX_COVERS) || (self.cover)(mount).is_err() {
            self.masked.remove(path);
            self.failures.insert(path.into());
        }
    }

    pub fn report(&self) -> Report {
        let exists = |path: &&PathBuf| self.tree.dir().stat(path).is_ok();
        let masked = self.masked.iter().filter(exists).take(MAX_NAMED).map(|path| {
            format!(
                "{} was saved during the run, and its secrets were masked from then on; --read {} would show them",
                escaped(path),
                quoted(&self.tree.root.join(path))
            )
        });
        let left = self.left.iter().filter(exists).take(MAX_NAMED).map(|path| {
            format!(
                "{} seems to have been saved by the jail, so its secrets were not masked; the next run masks them",
                escaped(path)
            )
        });
        let failures = self.failures.iter().take(MAX_NAMED).map(|path| {
            format!("{} was saved during the run, and could NOT be masked", escaped(path))
        });
        Report { warnings: failures.collect(), notices: masked.chain(left).collect() }
    }
}

/// Cleans the file's pages, so that the next write to them is counted. Returns whether this file
/// system counts them.
fn flush(file: &File) -> bool {
    let kind = rustix::fs::fstatfs(file).map(|found| found.f_type as u32);
    kind.is_ok_and(|kind| COUNTING_FILE_SYSTEMS.contains(&kind)) && file.sync_data().is_ok()
}
