//! An agent's own locks on its login, so that it and a supervisor never spend one refresh token twice.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::policy::credentials::Login;

/// A lock that is a directory counts as abandoned when it has not been touched for this long.
const STALE: Duration = Duration::from_secs(60);
const TOUCH: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct LoginLocks {
    files: Vec<File>,
    directories: Vec<(PathBuf, JoinHandle<()>)>,
}

impl LoginLocks {
    /// `dir` holds the login's file.
    pub async fn take(login: &Login, dir: &Path) -> io::Result<Self> {
        let place = |pattern: &String| {
            let mut path = dir.as_os_str().to_owned();
            path.push(pattern.trim_start_matches("{dir}"));
            PathBuf::from(path)
        };
        let mut locks = Self::default();
        let all = async {
            // Lock the directory too, which keeps two supervisors apart where the agent has no lock.
            locks.hold(File::open(dir)?).await;
            for path in login.lock_files.iter().map(place) {
                locks.hold(File::options().append(true).create(true).mode(0o600).open(path)?).await;
            }
            for path in login.lock_directories.iter().map(place) {
                locks.make(path).await?;
            }
            io::Result::Ok(())
        };
        timeout(STALE + TOUCH * 5, all)
            .await
            .map_err(|_| io::Error::other("another process keeps the login locked"))??;
        Ok(locks)
    }

    /// Waits for a lock. On a file system without locks it goes on, as the agent does.
    async fn hold(&mut self, file: File) {
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            sleep(RETRY).await;
        }
        self.files.push(file);
    }

    async fn make(&mut self, path: PathBuf) -> io::Result<()> {
        while let Err(error) = fs::create_dir(&path) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(error);
            }
            let age = fs::metadata(&path)
                .and_then(|found| found.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if age.is_none_or(|age| age < STALE) || fs::remove_dir(&path).is_err() {
                sleep(RETRY).await;
            }
        }
        let made = File::open(&path)?;
        let toucher = tokio::spawn(async move {
            while made.set_modified(SystemTime::now()).is_ok() {
                sleep(TOUCH).await;
            }
        });
        self.directories.push((path, toucher));
        Ok(())
    }
}

impl Drop for LoginLocks {
    fn drop(&mut self) {
        for (path, toucher) in self.directories.iter().rev() {
            toucher.abort();
            // If this fails, the lock counts as abandoned after a minute.
            fs::remove_dir(path).ok();
        }
    }
}
