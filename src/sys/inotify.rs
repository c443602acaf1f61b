//! Ends inotify watches without waiting.

use std::os::fd::{AsRawFd, BorrowedFd};

/// Closing a descriptor that has watches waits about 7 ms for the kernel to free them. Watches that
/// were removed beforehand are freed together, so several descriptors share one wait.
pub fn remove_watches(inotify: BorrowedFd) {
    let listed = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", inotify.as_raw_fd()));
    for line in listed.unwrap_or_default().lines() {
        let number = line.strip_prefix("inotify wd:").and_then(|rest| rest.split(' ').next());
        if let Some(watch) = number.and_then(|number| i32::from_str_radix(number, 16).ok()) {
            rustix::fs::inotify::remove_watch(inotify, watch).ok();
        }
    }
}
