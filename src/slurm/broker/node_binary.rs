//! Finds or makes the copy of this binary that compute nodes run.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    slurm::{Result, payload::context::JobContext},
    sys::dir::Dir,
    text::shown,
};

/// A path of this binary that nodes can reach, that no jail can write, and that outlives an upgrade.
pub fn node_binary(context: &JobContext) -> Result<PathBuf> {
    let (own, state_dir) = (
        fs::metadata("/proc/self/exe")?,
        context.job_dir.ancestors().nth(4).ok_or("the jail has no state")?,
    );
    if is_node_local(state_dir) {
        let problem = "where compute nodes cannot reach the binary and the private home; set `state_dir` to shared storage";
        return Err(format!("state is kept in {}, {problem}", shown(state_dir)).into());
    } else if let Some(path) = &context.policy.slurm.binary {
        let is_roots = fs::metadata(path).is_ok_and(|found| {
            found.uid() != rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0
        });
        return if is_roots {
            Ok(path.clone())
        } else {
            Err(format!(
                    "`slurm.binary` is {}, which is missing or writable by a jail; ask your administrator",
                    shown(path)
                )
                .into())
        };
    }
    let name = format!("{:x}", own.mtime() as u64 ^ (own.len() << 32));
    let path = state_dir.join("bin").join(&name);
    if path.as_os_str().len() > 115
        || path.as_os_str().as_encoded_bytes().iter().any(u8::is_ascii_whitespace)
    {
        return Err(format!(
            "{} cannot stand in a `#!` line; set `state_dir` to a short path without spaces",
            shown(&path)
        )
        .into());
    } else if !path.exists() {
        Dir::open(state_dir)?.write(
            &Path::new("bin").join(name),
            &fs::read("/proc/self/exe")?,
            0o700,
        )?;
    }
    rustix::fs::access(&path, rustix::fs::Access::EXEC_OK)
        .map_err(|_| format!("programs in {} cannot be run; move `state_dir`", shown(state_dir)))?;
    Ok(path)
}

pub fn is_node_local(path: &Path) -> bool {
    ["/tmp", "/dev/shm", "/run"].iter().any(|top| path.starts_with(top))
}
