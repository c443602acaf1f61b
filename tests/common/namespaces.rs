//! A stand-in for the host: network and mount namespaces that belong to one test.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::net::{AddressFamily, SocketType};

use super::process::Run;
use super::tools;

/// Descriptors that keep the namespaces alive, in the order in which they are joined.
pub struct Namespaces(Arc<Vec<File>>);

impl Namespaces {
    pub fn new(binds: &[(String, String)]) -> Self {
        let c_string = |text: &String| CString::new(text.as_str()).unwrap();
        let binds: Vec<_> = binds.iter().map(|(from, at)| (c_string(from), c_string(at))).collect();
        // Anyone but root needs a user namespace to make the others, and keeps their ids in it.
        let maps = (!geteuid().is_root())
            .then(|| (format!("{0} {0} 1", geteuid()), format!("{0} {0} 1", getegid())));
        let kinds: &[&str] = if maps.is_some() { &["user", "net", "mnt"] } else { &["net", "mnt"] };

        let mut maker = Command::new(tools::probe());
        maker.arg("hold").env_clear().stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: `make` makes system calls only, and allocates nothing.
        unsafe { maker.pre_exec(move || make(maps.as_ref(), &binds)) };
        let mut maker = maker.start();
        maker.expect("ready");
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", maker.pid())).unwrap();
        Self(Arc::new(kinds.iter().map(open).collect()))
    }

    pub fn join(&self, command: &mut Command) {
        let namespaces = Arc::clone(&self.0);
        let join = move || {
            // Joining a mount namespace moves the process to its root.
            let mut directory = [0; libc::PATH_MAX as usize];
            // SAFETY: the length is the buffer's.
            unsafe { libc::getcwd(directory.as_mut_ptr(), directory.len()) };
            for namespace in namespaces.iter() {
                setns(namespace, CloneFlags::empty())?;
            }
            // SAFETY: the buffer began as zeroes, so it holds a C string even if getcwd failed.
            Ok(rustix::process::chdir(unsafe { CStr::from_ptr(directory.as_ptr()) })?)
        };
        // SAFETY: the closure makes system calls only, and allocates nothing.
        unsafe { command.pre_exec(join) };
    }
}

fn make(maps: Option<&(String, String)>, binds: &[(CString, CString)]) -> io::Result<()> {
    if let Some((uids, gids)) = maps {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", uids)?;
        write(c"/proc/self/gid_map", gids)?;
    }
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for (from, at) in binds {
        mount_bind(from.as_c_str(), at.as_c_str())?;
    }
    raise_loopback()
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`.
    nix::Error::result(unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    })?;
    Ok(())
}
