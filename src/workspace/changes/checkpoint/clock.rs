//! Tells whether a file's stamp can be trusted from now on.
//!
//! Two changes within one tick of a file system's clock get the same time. So a stamp is trusted
//! only if its time was already past before the file was read.

use std::{
    collections::HashMap,
    fs::File,
    io,
    sync::Mutex,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::fs::Stat;

use super::entry::Stamp;
use crate::{
    sys,
    workspace::{changes::store::Store, tree::FileSystem},
};

pub struct Clock<'a> {
    store: &'a Store,
    /// The store's device and its own time, which a new file there tells.
    device: u64,
    store_time: Mutex<i64>,
    /// For other file systems there is only this machine's time, with a margin.
    our_time: Duration,
    kinds: Mutex<HashMap<u64, FileSystem>>,
}

impl<'a> Clock<'a> {
    pub fn new(store: &'a Store) -> io::Result<Self> {
        let now = store.clock()?;
        let our_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (store_time, kinds) = (Stamp::of(&now).changed.into(), Mutex::default());
        Ok(Self { store, device: now.st_dev, store_time, our_time, kinds })
    }

    /// Call it before the file is read.
    pub fn is_settled(&self, file: &File, stat: &Stat) -> bool {
        let kind =
            *sys::lock(&self.kinds).entry(stat.st_dev).or_insert_with(|| FileSystem::of(file));
        let (Some(tick), changed) = (kind.tick(stat), Stamp::of(stat).changed) else {
            return false;
        };
        if stat.st_dev == self.device {
            return changed < *sys::lock(&self.store_time);
        }
        i128::from(changed) < self.our_time.saturating_sub(tick).as_nanos() as i128
    }

    /// Making a hard link changes a file's stamp. Waiting for the next tick takes less time than
    /// hashing the file once more at the next checkpoint.
    pub fn wait_until_past(&self, stat: &Stat) {
        for _ in 0..10 {
            let Ok(now) = self.store.clock().map(|now| Stamp::of(&now).changed) else { return };
            if now > Stamp::of(stat).changed {
                let mut time = sys::lock(&self.store_time);
                *time = now.max(*time);
                return;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
