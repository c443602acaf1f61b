//! An ordinary user with a lived-in scratch home and a git project in it.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, geteuid, getresuid, seteuid, setgid, setgroups, setresuid};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use tempfile::TempDir;

use super::{Result, output};

/// The uid and gid that root takes.
const STAND_IN: u32 = 54321;

/// What a jail shows of the home, read-only. Each has a `bin` on `PATH`.
pub const TOOLCHAINS: [&str; 4] = [".cargo", ".local", ".nvm/versions/node/v22.0.0", ".pyenv"];

const FILES: [(&str, &str); 13] = [
    (
        ".config/agent-sandbox/config.toml",
        "network.allow = ['@github', 'example.org']\nenv.pass = 'MY_*'\n",
    ),
    (".aws/credentials", "[default]\n"),
    (".bashrc", "alias l=ls\n"),
    (".cargo/credentials.toml", ""),
    (".claude/settings.json", "{}\n"),
    (".codex/config.toml", ""),
    (".config/gh/hosts.yml", ""),
    (".gitconfig", "[user]\nname = Test\nemail = test@example.org\n"),
    (".npmrc", "fund=false\n"),
    (".rustup/toolchains/stable/version", ""),
    (".ssh/id_ed25519", "dummy\n"),
    ("project/README.md", "# Project\n"),
    ("project/src/main.py", "print()\n"),
];

pub struct User {
    pub home: PathBuf,
    pub project: PathBuf,
    launcher: PathBuf,
    mounts: RefCell<Vec<PathBuf>>,
    _scratch: TempDir,
}

impl User {
    /// If root calls this, the whole process becomes the user. Switching in each child instead
    /// would take a slower way of spawning, and add its cost to every figure.
    pub fn new() -> Result<Self> {
        // Not $TMPDIR, which may be closed to other users; so may the directory of the build.
        let scratch = tempfile::Builder::new().prefix("jail-bench-").tempdir_in("/tmp")?;
        let launcher = scratch.path().join("agent-sandbox");
        let built = env::var_os("AGENT_SANDBOX_BIN")
            .map_or_else(|| env!("CARGO_BIN_EXE_agent-sandbox").into(), PathBuf::from);
        fs::copy(&built, &launcher).map_err(|error| format!("{}: {error}", built.display()))?;
        let home = scratch.path().join("home");
        if geteuid().is_root() {
            isolate(scratch.path(), &home)?;
            for path in [scratch.path(), &launcher] {
                chown(path, Some(STAND_IN), Some(STAND_IN))?;
            }
            setgroups(&[])?;
            setgid(Gid::from_raw(STAND_IN))?;
            // The saved uid is for `with_all_rights`. A child loses it at exec.
            setresuid(Uid::from_raw(STAND_IN), Uid::from_raw(STAND_IN), Uid::from_raw(0))?;
        }
        let user = Self {
            project: home.join("project"),
            home,
            launcher,
            mounts: RefCell::default(),
            _scratch: scratch,
        };
        user.move_in()?;
        Ok(user)
    }

    fn move_in(&self) -> Result<()> {
        for toolchain in TOOLCHAINS {
            fs::create_dir_all(self.home.join(toolchain).join("bin"))?;
        }
        for (name, content) in FILES {
            let path = self.home.join(name);
            fs::create_dir_all(path.parent().ok_or(name)?)?;
            fs::write(path, content)?;
        }
        for arguments in [&["init"][..], &["add", "."], &["commit", "--message", "Start"]] {
            output(self.command("git").args(arguments))?;
        }
        Ok(())
    }

    /// Shows a tree of this machine in the home, wherever it is. Only for root.
    pub fn borrow(&self, tree: &Path, name: &str) -> Result<PathBuf> {
        let path = self.home.join(name);
        fs::create_dir_all(&path)?;
        self.with_all_rights(|| mount_bind(tree, &path))??;
        self.mounts.borrow_mut().push(path.clone());
        Ok(path)
    }

    /// A command outside any jail, in the project, with a small environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.project)
            .stdin(Stdio::null())
            .env_clear()
            .env("HOME", &self.home)
            .env("LANG", "C.UTF-8")
            .env("PATH", self.own_path() + ":/usr/bin:/bin");
        command
    }

    /// `PATH` less the system's directories, where Slurm may be.
    pub fn own_path(&self) -> String {
        TOOLCHAINS.map(|name| format!("{}/{name}/bin:", self.home.display())).concat()
            + "/usr/local/bin"
    }

    /// `agent-sandbox ARGUMENTS`: Cargo's build, unless `AGENT_SANDBOX_BIN` names another.
    pub fn jail(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.launcher);
        command.args(arguments);
        command
    }

    /// The largest resident size of a command's processes, in MiB.
    pub fn peak(&self, command: &Command) -> Result<f64> {
        let mut timed = self.command("/usr/bin/time");
        timed.args(["--format=%M", "--output=../peak"]).arg(command.get_program());
        timed.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        output(timed.args(command.get_args()))?;
        Ok(fs::read_to_string(self.home.join("peak"))?.trim().parse::<f64>()? / 1024.0)
    }

    /// Does something with the rights that the benchmark was started with.
    pub fn with_all_rights<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        let ids = getresuid()?;
        seteuid(ids.saved)?;
        let result = action();
        seteuid(ids.effective)?;
        Ok(result)
    }
}

impl Drop for User {
    /// Before the scratch directory is removed, with whatever lies in it.
    fn drop(&mut self) {
        let detach = |path: &PathBuf| unmount(path, UnmountFlags::DETACH);
        if !matches!(
            self.with_all_rights(|| self.mounts.borrow().iter().try_for_each(detach)),
            Ok(Ok(()))
        ) {
            eprintln!("cannot unmount what was borrowed, so {} is left", self.home.display());
            std::process::exit(1);
        }
    }
}

/// Enters namespaces that have only a loopback device, and an account for the user.
fn isolate(scratch: &Path, home: &Path) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    output(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    let passwd = format!("bench:x:{STAND_IN}:{STAND_IN}::{}:/bin/sh\n", home.display());
    for (name, entry) in [("passwd", passwd), ("group", format!("bench:x:{STAND_IN}:\n"))] {
        let (real, copy) = (Path::new("/etc").join(name), scratch.join(name));
        fs::write(&copy, fs::read_to_string(&real)? + &entry)?;
        mount_bind(&copy, &real)?;
    }
    Ok(())
}
