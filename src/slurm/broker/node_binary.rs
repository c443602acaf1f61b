//! Finds or makes the copy of this binary that compute nodes run.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    slurm::{Result, payload::context::JobContext},
    sys::dir::Dir,
    text::escaped,
};

/// The kernel cuts a longer `#!` line short.
const MAX_INTERPRETER: usize = 115;

/// A path of this binary that nodes can reach, that no jail can write, and that outlives an upgrade.
pub fn node_binary(context: &JobContext) -> Result<PathBuf> {
    // The job directory is STATE/projects/PROJECT/slurm/RUN.
    let state_dir = context.job_dir.ancestors().nth(4).ok_or("the jail has no state")?;
    if is_node_local(state_dir) {
        let problem = "where compute nodes cannot reach the binary and the private home; set `state_dir` to shared storage";
        return Err(format!("state is kept in {}, {problem}", escaped(state_dir)).into());
    }
    match &context.policy.slurm.binary {
        Some(path) => site_binary(path),
        None => private_copy(state_dir),
    }
}

fn site_binary(path: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    if fs::metadata(path).is_ok_and(|found| found.uid() != user && found.mode() & 0o022 == 0) {
        return Ok(path.into());
    }
    let problem = "which is missing or writable by a jail; ask your administrator";
    Err(format!("`slurm.binary` is {}, {problem}", escaped(path)).into())
}

/// Each build gets a copy of its own, which is named after its time and size.
fn private_copy(state_dir: &Path) -> Result<PathBuf> {
    let own = fs::metadata("/proc/self/exe")?;
    let relative = PathBuf::from(format!("bin/{:x}", own.mtime() as u64 ^ (own.len() << 32)));
    let path = state_dir.join(&relative);
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > MAX_INTERPRETER || bytes.iter().any(u8::is_ascii_whitespace) {
        let remedy = "set `state_dir` to a short path without spaces";
        return Err(format!("{} cannot stand in a `#!` line; {remedy}", escaped(&path)).into());
    }
    if !path.exists() {
        Dir::open(state_dir)?.write(&relative, &fs::read("/proc/self/exe")?, 0o700)?;
    }
    rustix::fs::access(&path, rustix::fs::Access::EXEC_OK).map_err(|_| {
        format!("programs in {} cannot be run; move `state_dir`", escaped(state_dir))
    })?;
    Ok(path)
}

/// Whether each node usually has its own directory at this path.
pub fn is_node_local(path: &Path) -> bool {
    ["/tmp", "/dev/shm", "/run"].iter().any(|top| path.starts_with(top))
}
