//! Tells whether the jail can have written a file.
//!
//! The kernel tells an unprivileged watcher that a file was saved, and not by whom. It does count
//! the bytes that each process writes. If the jail's count stood still, the save came from outside.

use std::{
    collections::VecDeque,
    fs,
    thread::sleep,
    time::{Duration, SystemTime},
};

use crate::sys::read::paths_in;

const MAX_SAMPLES: usize = 4096;
/// A file's time lags behind ours by up to one tick of the kernel.
const TICK: Duration = Duration::from_millis(10);

/// What the jail's processes, living and reaped, have written so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Written {
    /// To files, pipes, sockets and terminals.
    bytes: u64,
    /// In pages that were clean before.
    to_disk: u64,
}

#[derive(Clone, Copy)]
pub struct Sample {
    time: SystemTime,
    written: Written,
}

/// A save whose author is in question.
pub struct Save {
    pub time: SystemTime,
    /// Its author wrote at least so many bytes.
    pub length: usize,
    /// Whether it must have dirtied a page that the kernel counts.
    pub reached_disk: bool,
    /// A count from when the file was last read, before this save.
    pub last_read: Option<Sample>,
}

pub struct JailWrites {
    init: u32,
    /// The oldest first. Each differs from the one before.
    samples: VecDeque<Sample>,
}

impl JailWrites {
    /// To be made before the command starts.
    pub fn new(init: u32) -> Self {
        Self { init, samples: VecDeque::new() }
    }

    /// `None` if a process cannot be read, as one that has made itself undumpable.
    fn count(&self) -> Option<Sample> {
        // A process that is starting or ending is unreadable for a moment.
        for _ in 0..20 {
            if let Some(written) = below(self.init) {
                return Some(Sample { time: SystemTime::now(), written });
            }
            sleep(Duration::from_millis(2));
        }
        None
    }

    /// Counts, and keeps the result for later saves to be compared with.
    pub fn sample(&mut self) -> Option<Sample> {
        let sample = self.count()?;
        if sample.written != self.latest() {
            if self.samples.len() == MAX_SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(sample);
        }
        Some(sample)
    }

    /// Takes a sample, and returns whether the count has moved since the last.
    pub fn is_busy(&mut self) -> bool {
        let before = self.latest();
        self.sample().is_some_and(|sample| sample.written != before)
    }

    fn latest(&self) -> Written {
        self.samples.back().map(|sample| sample.written).unwrap_or_default()
    }

    pub fn could_have_made(&self, save: &Save) -> bool {
        let earlier = self.samples.iter().rfind(|sample| sample.time + TICK < save.time);
        let before = earlier.into_iter().chain(&save.last_read).max_by_key(|sample| sample.time);
        let before = before.map(|sample| sample.written).unwrap_or_default();
        // The sum falls when init reaps a process, whose share is then lost to us.
        let now = self.count().filter(|_| !children(self.init).is_empty());
        now.is_none_or(|Sample { written: now, .. }| {
            now.bytes.abs_diff(before.bytes) >= save.length as u64
                && (now.to_disk != before.to_disk || !save.reached_disk)
        })
    }
}

/// The sum for all that descend from a process. `None` if one cannot be read, or was reaped meanwhile.
fn below(pid: u32) -> Option<Written> {
    let (mut processes, mut listed) = (vec![pid], 0);
    while let Some(parent) = processes.get(listed) {
        processes.extend(children(*parent));
        listed += 1;
    }
    let mut sum = Written::default();
    for process in &processes[1..] {
        let text = match fs::read_to_string(format!("/proc/{process}/io")) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                // Init's own child for a `jails shell` is undumpable too, and writes no file.
                if seccomp_state(*process)? != seccomp_state(pid)? {
                    return None;
                }
                continue;
            }
            text => text.unwrap_or_default(),
        };
        let field = |name: &str| {
            text.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok()).unwrap_or(0)
        };
        sum.bytes += field("wchar: ");
        sum.to_disk += field("write_bytes: ");
    }
    // A reaped process has its count added to its parent's, so it was counted twice or not at all.
    processes[1..].iter().all(|process| is_unreaped(*process)).then_some(sum)
}

/// Each of the jail's commands has a filter more than init. Where the kernel does not count filters,
/// the two can look alike, and a save is then masked rather than left.
fn seccomp_state(pid: u32) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(status.lines().filter(|line| line.starts_with("Seccomp")).collect())
}

fn children(pid: u32) -> Vec<u32> {
    let tasks = paths_in(format!("/proc/{pid}/task").as_ref());
    let lists = String::from_iter(tasks.flat_map(|task| fs::read_to_string(task.join("children"))));
    lists.split_whitespace().flat_map(str::parse).collect()
}

fn is_unreaped(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the command's name, which is in brackets and may hold any byte.
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    after_name.get(1).is_some_and(|state| *state != b'X')
}

#[cfg(test)]
mod tests {
    use std::{
        os::fd::AsFd,
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn a_process_that_is_reaped_during_a_count_is_counted_once() {
        // The shell with the loop stays until its input ends, so that the sum has no reason to fall.
        let script = "(for _ in $(seq 1000); do /bin/echo x; done >/dev/null; echo; cat); true";
        let (input, output) = (Stdio::piped(), Stdio::piped());
        let mut shell =
            Command::new("sh").args(["-c", script]).stdin(input).stdout(output).spawn().unwrap();
        let mut sums = Vec::new();
        let ended = shell.stdout.take().unwrap();
        let has_ended = || crate::sys::events::wait_readable([ended.as_fd()], Some(Duration::ZERO));
        while has_ended().unwrap() == [false] {
            sums.extend(below(shell.id()).map(|written| written.bytes));
        }
        shell.wait().unwrap();
        assert_eq!(sums.windows(2).find(|pair| pair[1] < pair[0]), None);
    }
}
