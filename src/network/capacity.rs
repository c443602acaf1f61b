//! Shares out the supervisor's descriptors, so that a jail's network cannot use them all up.

use rustix::process::{Resource, getrlimit};

const MAX_CONNECTIONS: usize = 4096;
const MAX_LISTENERS: usize = 2048;
/// Kept for the guard, the control socket and its callers, and the host's name lookups.
const RESERVE: usize = 128;

#[derive(Clone, Copy)]
pub struct Capacity {
    /// Each has two descriptors.
    pub connections: usize,
    /// How many may be added to those that the jail starts with.
    pub listeners: usize,
    /// Descriptors that only make a connection faster: pipes, and parallel attempts to connect.
    pub extras: usize,
}

impl Capacity {
    /// Shares out what this process may still open.
    pub fn measure() -> Self {
        let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        let open = std::fs::read_dir("/proc/self/fd").map_or(RESERVE, Iterator::count);
        Self::of(limit.saturating_sub(open))
    }

    fn of(free: usize) -> Self {
        let usable = free - RESERVE.min(free / 2);
        let (listeners, extras) = (MAX_LISTENERS.min(usable / 8), usable / 16);
        let connections = MAX_CONNECTIONS.min((usable - listeners - extras) / 2);
        Self { connections, listeners, extras: extras.min(2 * MAX_CONNECTIONS) }
    }

    pub fn connections_reason(self) -> String {
        let remedy = remedy(self.connections, MAX_CONNECTIONS);
        format!("a jail may have {} connections at once{remedy}", self.connections)
    }

    pub fn listeners_reason(self) -> String {
        let remedy = remedy(self.listeners, MAX_LISTENERS);
        format!("a jail may use {} pairs of a name and a port above 1023{remedy}", self.listeners)
    }
}

fn remedy(share: usize, most: usize) -> &'static str {
    if share < most { " under this limit on open files; raise `ulimit -Hn`" } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_leave_the_reserve_at_any_limit() {
        for free in (0..30_000).chain([usize::MAX]) {
            let Capacity { connections, listeners, extras } = Capacity::of(free);
            let left = free - (2 * connections + listeners + extras);
            assert!(left >= RESERVE.min(free / 2), "{free}");
        }
        assert_eq!(Capacity::of(10_300).connections, MAX_CONNECTIONS);
        assert_eq!(Capacity::of(16_600).listeners, MAX_LISTENERS);
    }
}
