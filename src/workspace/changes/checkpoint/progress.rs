//! How far a capture has got, for another thread to show, and the way to stop it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::workspace::changes::store::StoreError;

#[derive(Debug, Default)]
pub struct Progress {
    /// Whether it waits for another process that writes to the store.
    pub is_waiting: AtomicBool,
    /// The entries listed so far.
    pub found: AtomicU64,
    /// The bytes that have been read, and that are to be read in all.
    pub read: AtomicU64,
    pub to_read: AtomicU64,
    is_cancelled: AtomicBool,
}

impl Progress {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn check(&self) -> Result<(), StoreError> {
        if self.is_cancelled.load(Relaxed) { Err(StoreError::Cancelled) } else { Ok(()) }
    }
}
