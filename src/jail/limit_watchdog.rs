//! Holds the limits on memory and processes where there is no cgroup. It runs in init, whose
//! `/proc` shows the jail alone.

use std::{fs, io, time::Duration};

use rustix::process::{Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use super::spec::{limits::LimitSpec, view::OWN_DIR};
use crate::{
    policy::limits::Limit,
    sys::{
        process::{CloneFlags, fork},
        read::paths_in,
    },
};

pub const INTERVAL: Duration = Duration::from_millis(20);

/// A limit that is reached, and whether it is exceeded too.
pub fn check(limits: &LimitSpec) -> Option<(Limit, bool)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&pid| pid != 1)
        .collect();
    let read = |pid, file| {
        fs::read(format!("/proc/{pid}/{file}"))
            .map(|text| String::from_utf8_lossy(&text).into_owned())
            .ok()
    };
    let states: Vec<_> =
        pids.iter().map(|&pid| (pid, read(pid, "status").unwrap_or_default())).collect();
    let threads: u64 = states.iter().map(|(_, status)| sum(status, &["Threads:"])).sum();
    if limits.processes.is_some_and(|most| threads > most) {
        return Some((Limit::Processes, true));
    }
    if let Some(most) = limits.memory {
        let resident = |status: &String| sum(status, &["RssAnon:", "RssShmem:", "VmSwap:"]);
        // Pages that a fork shares count once in the second figure, which is slow, and closed if
        // the process is undumpable.
        let shared_out = |(pid, status): &(u32, String)| {
            let rollup = read(*pid, "smaps_rollup").filter(|text| text.contains("Pss_Anon:"));
            rollup.map_or_else(
                || resident(status),
                |text| sum(&text, &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]),
            )
        };
        let unmapped = in_files() + pids.iter().map(|&pid| in_memory_files(pid)).sum::<u64>();
        let exceeds = |kibibytes: u64| kibibytes * 1024 + unmapped > most;
        if exceeds(states.iter().map(|(_, status)| resident(status)).sum())
            && exceeds(states.iter().map(shared_out).sum())
        {
            return Some((Limit::Memory, true));
        }
    }
    limits.processes.filter(|&most| threads == most).map(|_| (Limit::Processes, false))
}

fn sum(table: &str, names: &[&str]) -> u64 {
    let values =
        table.lines().filter_map(|line| names.iter().find_map(|name| line.strip_prefix(name)));
    values.filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok()).sum()
}

/// Bytes in the jail's temporary directories and System V segments.
fn in_files() -> u64 {
    let temporary = rustix::fs::statvfs(OWN_DIR)
        .map_or(0, |found| (found.f_blocks - found.f_bfree) * found.f_frsize);
    let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    temporary
        + segments
            .lines()
            .filter_map(|line| line.split_whitespace().nth(14)?.parse::<u64>().ok())
            .sum::<u64>()
}

fn in_memory_files(pid: u32) -> u64 {
    let descriptors = paths_in(format!("/proc/{pid}/fd").as_ref());
    let in_memory = descriptors.filter(|path| {
        fs::read_link(path)
            .is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"/memfd:"))
    });
    in_memory
        .filter_map(|path| rustix::fs::stat(&path).ok())
        .map(|stat| stat.st_blocks as u64 * 512)
        .sum()
}

pub fn is_tmp_full() -> bool {
    rustix::fs::statvfs(OWN_DIR).is_ok_and(|found| found.f_bavail == 0 || found.f_favail == 0)
}

/// Makes a fork past `most` fail, if the kernel counts the jail's processes by themselves. Before
/// Linux 5.14 it counts all of the user's, and then the watchdog is left alone with it.
pub fn limit_processes(most: u64) -> io::Result<()> {
    let before = getrlimit(Resource::Nproc);
    // Init and its child.
    setrlimit(Resource::Nproc, Rlimit { current: Some(2), ..before })?;
    let Ok(child) = fork(CloneFlags::empty(), || 0) else {
        return Ok(setrlimit(Resource::Nproc, before)?);
    };
    waitpid(Some(child), WaitOptions::empty())?;
    let most = Some(before.maximum.unwrap_or(u64::MAX).min(most + 1));
    Ok(setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })?)
}
