//! Counts the open connections, and makes room by ending those that the jail has closed.

use std::{
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch},
    task::AbortHandle,
    time::{Instant, timeout_at},
};

use super::{capacity::Capacity, tcp_sockets::Ends};
use crate::sys::lock;

/// A client may connect, send and close faster than we dial. Such a connection gets this long to
/// deliver before it is ended to make room.
const DELIVERY_TIME: Duration = Duration::from_secs(1);

pub struct Slots {
    pub capacity: Capacity,
    /// Held from accepting a connection until it has a slot, so that only one is ever uncounted.
    pub admission: tokio::sync::Mutex<()>,
    free: Arc<Semaphore>,
    listeners: Semaphore,
    extras: Arc<Semaphore>,
    /// The oldest first.
    taken: Mutex<Vec<Weak<Slot>>>,
    sending: watch::Sender<()>,
}

/// One connection's place. It is free again when all of the connection's tasks have ended.
pub struct Slot {
    /// Unset while a published port's connection has not reached the jail.
    pub ends: OnceLock<Ends>,
    /// Held until all that the jail will send has been passed on.
    sending: Mutex<Option<watch::Receiver<()>>>,
    tasks: Mutex<Vec<AbortHandle>>,
    opened: Instant,
    _permit: OwnedSemaphorePermit,
}

impl Slots {
    pub fn new() -> Self {
        let capacity = Capacity::measure();
        Self {
            capacity,
            admission: tokio::sync::Mutex::new(()),
            free: Arc::new(Semaphore::new(capacity.connections)),
            listeners: Semaphore::new(capacity.listeners),
            extras: Arc::new(Semaphore::new(capacity.extras)),
            taken: Mutex::default(),
            sending: watch::Sender::new(()),
        }
    }

    /// A slot, unless the jail still holds all of its connections. `on_loss` hears of a connection
    /// that had to be ended before its server was done with what the jail sent.
    pub async fn take(
        &self,
        is_closed: impl Fn(Ends) -> bool,
        on_loss: impl FnOnce(Ends),
    ) -> Option<Arc<Slot>> {
        let permit = match self.free.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => self.make_room(is_closed, on_loss).await?,
        };
        let slot = Arc::new(Slot {
            _permit: permit,
            opened: Instant::now(),
            ends: OnceLock::new(),
            sending: Mutex::new(Some(self.sending.subscribe())),
            tasks: Mutex::default(),
        });
        let mut taken = lock(&self.taken);
        if taken.len() >= 2 * self.capacity.connections {
            taken.retain(|slot| slot.strong_count() > 0);
        }
        taken.push(Arc::downgrade(&slot));
        Some(slot)
    }

    /// Ends every closed connection that has nothing left to pass on, or else the oldest closed one.
    async fn make_room(
        &self,
        is_closed: impl Fn(Ends) -> bool,
        on_loss: impl FnOnce(Ends),
    ) -> Option<OwnedSemaphorePermit> {
        let next_free = || self.free.clone().acquire_owned();
        let is_closed = |slot: &Arc<Slot>| slot.ends.get().is_some_and(|&ends| is_closed(ends));
        let mut has_room = false;
        for slot in self.open().into_iter().filter(|slot| slot.has_sent_all() && is_closed(slot)) {
            slot.abort();
            has_room = true;
        }
        if !has_room {
            // Weak, so that the slot can come free meanwhile.
            let (deadline, oldest) = (self.open().iter().find(|slot| is_closed(slot)))
                .map(|slot| (slot.opened + DELIVERY_TIME, Arc::downgrade(slot)))?;
            if let Ok(permit) = timeout_at(deadline, next_free()).await {
                return permit.ok();
            }
            if let Some(slot) = oldest.upgrade() {
                slot.abort();
                if let Some(&ends) = slot.ends.get().filter(|_| !slot.has_sent_all()) {
                    on_loss(ends);
                }
            }
        }
        next_free().await.ok()
    }

    fn open(&self) -> Vec<Arc<Slot>> {
        lock(&self.taken).iter().filter_map(Weak::upgrade).collect()
    }

    /// The right to one more listener.
    pub fn take_listener(&self) -> Option<SemaphorePermit<'_>> {
        self.listeners.try_acquire().ok()
    }

    /// The right to open `count` descriptors that a connection can do without.
    pub fn take_extras(&self, count: u32) -> Option<OwnedSemaphorePermit> {
        self.extras.clone().try_acquire_many_owned(count).ok()
    }

    /// Waits until no connection has anything more to pass on from the jail.
    pub async fn all_sent(&self) {
        self.sending.closed().await;
    }
}

impl Slot {
    /// Runs a part of the connection's work in a task that holds the slot, and is aborted with it.
    pub fn spawn(self: &Arc<Self>, work: impl Future + Send + 'static) {
        let slot = self.clone();
        let task = tokio::spawn(async move {
            work.await;
            drop(slot);
        });
        let mut tasks = lock(&self.tasks);
        tasks.retain(|task| !task.is_finished());
        tasks.push(task.abort_handle());
    }

    /// The jail will send no more, and the kernel has all that it sent.
    pub fn mark_sent(&self) {
        *lock(&self.sending) = None;
    }

    pub fn has_sent_all(&self) -> bool {
        lock(&self.sending).is_none()
    }

    fn abort(&self) {
        lock(&self.tasks).iter().for_each(AbortHandle::abort);
    }
}
