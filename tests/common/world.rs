//! One test's scratch home and project, and the commands that start in them.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use nix::unistd::{Gid, Uid, getegid, geteuid, setgid, setgroups, setsid, setuid};
use tempfile::TempDir;

use super::namespaces::{Namespaces, SERVER_ADDRESS};
use super::process::Run;
use super::{old_kernel, tools};

/// The uid and gid that root takes to act as an ordinary user. No account is needed.
const STAND_IN: u32 = 54321;

/// Who starts the jail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    /// Whoever runs the tests, or a stand-in if that is root.
    Ordinary,
    /// Root, in a project of its own.
    Root,
    /// Root, in a project that an ordinary user owns, as in CI.
    RootAsGuest,
}

/// A scratch directory that holds `home`, `project` and whatever else the test makes.
///
/// Methods take paths as `~/in/the/home`, `project/file`, or `other/file` beside the two.
pub struct World {
    pub caller: Caller,
    namespaces: Option<Namespaces>,
    root: PathBuf,
    scratch: TempDir,
}

impl World {
    pub fn new(caller: Caller) -> Self {
        assert!(caller == Caller::Ordinary || geteuid().is_root(), "this test needs root");
        // Not $TMPDIR: it may be closed to other users, or too long for a socket's path.
        let scratch = tempfile::Builder::new().prefix("jail-test-").tempdir_in("/tmp").unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let world = Self { caller, namespaces: None, root, scratch };
        world.chmod("", 0o755);
        for directory in ["home", "project", "launcher", "tools/bin"] {
            world.mkdir(directory);
        }
        tools::install(&tools::launcher(), world.launcher().as_ref());
        tools::install(tools::probe(), world.path("tools/bin/probe").as_ref());
        world
    }

    /// The binary under test. It is not on `PATH`; the probe is.
    pub fn launcher(&self) -> String {
        self.path("launcher/agent-sandbox")
    }

    /// The uid and gid that start the launcher.
    pub fn caller_ids(&self) -> (u32, u32) {
        if self.caller == Caller::Ordinary { self.owner_ids() } else { (0, 0) }
    }

    /// The uid and gid that own the project, and everything else but the home.
    pub fn owner_ids(&self) -> (u32, u32) {
        match self.caller {
            Caller::Root => (0, 0),
            _ if geteuid().is_root() => (STAND_IN, STAND_IN),
            _ => (geteuid().as_raw(), getegid().as_raw()),
        }
    }

    /// The absolute form of `path`.
    pub fn path(&self, path: &str) -> String {
        let path = path.strip_prefix('~').map_or(path.to_owned(), |rest| format!("home{rest}"));
        self.root.join(path).to_str().unwrap().trim_end_matches('/').to_owned()
    }

    /// Makes a directory and its parents. Like `write`, `script` and `link`, returns the absolute path.
    pub fn mkdir(&self, path: &str) -> String {
        let path = self.path(path);
        if !Path::new(&path).exists() {
            self.make_parent(&path);
            fs::create_dir(&path).unwrap();
            self.chmod(&path, 0o755);
            self.hand_over(&path);
        }
        path
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(path);
        self.make_parent(&path);
        fs::write(&path, content).unwrap();
        self.chmod(&path, 0o644);
        self.hand_over(&path);
        path
    }

    /// Writes an executable shell script. Those in `tools/bin` are on `PATH`.
    pub fn script(&self, path: &str, body: &str) -> String {
        let path = self.path(path);
        let draft = self.write(&format!("{path}.draft"), format!("#!/bin/sh\n{body}\n"));
        tools::copy_as_executable(draft.as_ref(), path.as_ref());
        fs::remove_file(draft).unwrap();
        self.hand_over(&path);
        path
    }

    /// Makes a symbolic link at `path`. The target is taken as written.
    pub fn link(&self, path: &str, target: &str) -> String {
        let path = self.path(path);
        self.make_parent(&path);
        symlink(target, &path).unwrap();
        self.hand_over(&path);
        path
    }

    /// Writes the user's configuration file.
    pub fn config(&self, toml: &str) -> String {
        self.write("~/.config/agent-sandbox/config.toml", toml)
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        let path = self.path(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("reading {path}: {error}"))
    }

    pub fn exists(&self, path: &str) -> bool {
        fs::symlink_metadata(self.path(path)).is_ok()
    }

    /// Every name below a directory, relative to it and sorted. Links are not followed.
    pub fn tree(&self, path: &str) -> Vec<String> {
        let mut names = Vec::new();
        for entry in fs::read_dir(self.path(path)).unwrap().map(Result::unwrap) {
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type().unwrap().is_dir() {
                let below = self.tree(&format!("{}/{name}", self.path(path)));
                names.extend(below.iter().map(|rest| format!("{name}/{rest}")));
            }
            names.push(name);
        }
        names.sort();
        names
    }

    fn make_parent(&self, path: &str) {
        self.mkdir(Path::new(path).parent().unwrap().to_str().unwrap());
    }

    fn hand_over(&self, path: &str) {
        let in_home = Path::new(path).starts_with(self.path("~"));
        let (uid, gid) = if in_home { self.caller_ids() } else { self.owner_ids() };
        lchown(path, Some(uid), Some(gid)).unwrap();
    }

    /// Starts all later commands in a network namespace that has a loopback and nothing else.
    /// A test calls this before anything in it touches the network.
    pub fn isolate(&mut self) {
        self.isolate_with_mounts(&[]);
    }

    /// As `isolate`, on a "host" that has these bind mounts, each a source and a target.
    pub fn isolate_with_mounts(&mut self, binds: &[(&str, &str)]) {
        let binds: Vec<_> =
            binds.iter().map(|(from, at)| (self.path(from), self.path(at))).collect();
        self.namespaces = Some(Namespaces::new(&self.path("tools/bin/probe"), &binds));
    }

    /// The bind mounts under which the "host" finds these names, and no others, at the address of
    /// [`Self::server`]. They go to `isolate_with_mounts`.
    pub fn name_servers(&self, names: &[&str]) -> Vec<(&'static str, &'static str)> {
        let lines = names.iter().map(|name| format!("{SERVER_ADDRESS} {name}\n"));
        self.write("etc/hosts", format!("127.0.0.1 localhost\n{}", String::from_iter(lines)));
        self.write("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n");
        self.mkdir("etc/empty");
        let mut binds = vec![
            ("etc/hosts", "/etc/hosts"),
            ("etc/nsswitch.conf", "/etc/nsswitch.conf"),
            // This daemon would look names up on the real network.
            ("etc/empty", "/var/run/nscd"),
        ];
        binds.retain(|(_, at)| Path::new(at).exists());
        binds
    }

    /// Listens in the isolated network, at an address that passes for a public one.
    pub fn server(&self, port: u16) -> TcpListener {
        let namespaces = self.namespaces.as_ref().expect("a server needs an isolated world");
        namespaces.listen(&self.path("tools/bin/probe"), port)
    }

    /// A command outside the jail: run by the caller, in the project, in a POSIX session of its own.
    pub fn host(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path("project"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .env_clear()
            .env("AGENT_SANDBOX_NO_OFFER", "1")
            .env("HOME", self.path("~"))
            .env("PATH", format!("{}:{}", self.path("tools/bin"), tools::SYSTEM_PATH));
        if let Some(namespaces) = &self.namespaces {
            namespaces.join(&mut command);
        }
        let (ids, filter) = (self.caller_ids(), old_kernel::filter());
        // SAFETY: `start_afresh` makes system calls only, and allocates nothing.
        unsafe {
            command.pre_exec(move || start_afresh(ids).and_then(|()| old_kernel::imitate(filter)))
        };
        command
    }

    /// A shell script outside the jail, in which `$JAIL` is the binary under test.
    pub fn host_sh(&self, script: &str) -> Command {
        let mut command = self.host("sh");
        command.args(["-c", script]).env("JAIL", self.launcher());
        command
    }

    /// `agent-sandbox ARGUMENTS`.
    pub fn jail(&self, arguments: &[&str]) -> Command {
        let mut command = self.host(self.launcher());
        command.args(arguments);
        command
    }

    /// `agent-sandbox OPTIONS sh -c SCRIPT`.
    pub fn sh(&self, options: &[&str], script: &str) -> Command {
        self.jail(&[options, &["sh", "-c", script]].concat())
    }

    /// What the probe says inside a jail: `ok` or an errno's name. `probe.c` lists the operations.
    #[track_caller]
    pub fn probe(&self, options: &[&str], operation: &[&str]) -> String {
        self.jail(&[options, &["probe"], operation].concat()).run().success()
    }

    /// What the probe says with no jail.
    #[track_caller]
    pub fn probe_outside(&self, operation: &[&str]) -> String {
        self.host("probe").args(operation).run().success()
    }
}

/// Sheds the test runner's terminal, descriptors, ignored signals, umask and root's rights.
fn start_afresh((uid, gid): (u32, u32)) -> io::Result<()> {
    setsid()?;
    for descriptor in 3..1024 {
        // SAFETY: this takes no pointer, and gives EBADF for a descriptor that is not open.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours. Signals that cannot be set give EINVAL.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if uid != geteuid().as_raw() {
        setgroups(&[])?;
        setgid(Gid::from_raw(gid))?;
        setuid(Uid::from_raw(uid))?;
    }
    Ok(())
}
