//! Tells by one `stat` whether a directory's listing is still the same.
//!
//! A jail can set a directory's time of modification, but not its time of change.

use std::{
    os::fd::AsFd,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::fs::{Stat, fstat, fstatfs};
use serde::{Deserialize, Serialize};

/// The magic numbers of ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs.
const LOCAL: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x794c_7630,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0xca45_1a4e,
];
/// Those of NFS, Lustre, GPFS, CephFS and BeeGFS. On any other file system, such as FAT or one
/// behind FUSE, the time of change may be settable, so nothing is cached there.
const REMOTE: [u32; 5] = [0x6969, 0x0bd0_0bd0, 0x4750_4653, 0x00c3_6400, 0x1983_0326];

/// Two changes within one tick of a file system's clock get the same time. A listing is kept only
/// if the last change is older than this.
const FINE_TICK: Duration = Duration::from_millis(30);
const COARSE_TICK: Duration = Duration::from_secs(2);
/// A server's clock may also be behind ours.
const REMOTE_TICK: Duration = Duration::from_secs(120);

/// How far a file system's times of change can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    Local,
    Remote,
    Other,
}

impl FileSystem {
    pub fn of(file: impl AsFd) -> Self {
        match fstatfs(file).map(|found| found.f_type as u32) {
            Ok(kind) if LOCAL.contains(&kind) => Self::Local,
            Ok(kind) if REMOTE.contains(&kind) => Self::Remote,
            _ => Self::Other,
        }
    }

    /// How old a change must be, by this machine's clock, for the next to get another time.
    pub fn tick(self, stat: &Stat) -> Option<Duration> {
        match self {
            Self::Local if stat.st_ctime_nsec == 0 => Some(COARSE_TICK),
            Self::Local => Some(FINE_TICK),
            Self::Remote => Some(REMOTE_TICK),
            Self::Other => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stamp {
    inode: u64,
    seconds: i64,
    nanoseconds: u32,
    /// A client answers `stat` from its own cache, and asks the server only on `open`.
    pub needs_open: bool,
}

impl Stamp {
    /// The stamp of an open directory that is about to be listed. `None` if a later change could
    /// leave it the same.
    pub fn before_listing(dir: impl AsFd) -> Option<Self> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?;
        let (stat, kind) = (fstat(&dir).ok()?, FileSystem::of(&dir));
        let (stamp, tick) = (Self::of(&stat, kind == FileSystem::Remote), kind.tick(&stat)?);
        let changed = Duration::new(stamp.seconds.try_into().ok()?, stamp.nanoseconds);
        (changed + tick < now).then_some(stamp)
    }

    fn of(stat: &Stat, needs_open: bool) -> Self {
        let nanoseconds = stat.st_ctime_nsec as u32;
        Self { inode: stat.st_ino, seconds: stat.st_ctime, nanoseconds, needs_open }
    }

    pub fn matches(self, stat: &Stat) -> bool {
        self == Self::of(stat, self.needs_open)
    }
}
