//! An ordinary user with a lived-in scratch home and a git project in it.

use std::ffi::OsStr;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use nix::unistd::{Gid, Uid, geteuid, getresuid, seteuid, setgid, setgroups, setresuid};
use tempfile::TempDir;

use super::{Result, output};

/// The uid and gid that root takes. No account is needed.
const STAND_IN: u32 = 54321;

/// What a jail shows of the home, read-only. Each has a `bin` on `PATH`.
pub const TOOLCHAINS: [&str; 4] = [".cargo", ".local", ".nvm/versions/node/v22.0.0", ".pyenv"];

const FILES: [(&str, &str); 12] = [
    (".aws/credentials", "[default]\n"),
    (".bashrc", "alias l=ls\n"),
    (".cargo/credentials.toml", ""),
    (".claude/settings.json", "{}\n"),
    (".codex/config.toml", ""),
    (".config/gh/hosts.yml", ""),
    (".gitconfig", "[user]\nname = Test\nemail = test@example.org\n"),
    (".npmrc", "fund=false\n"),
    (".rustup/settings.toml", ""),
    (".ssh/id_ed25519", "dummy\n"),
    ("project/README.md", "# Project\n"),
    ("project/src/main.py", "print()\n"),
];

pub struct User {
    pub home: PathBuf,
    pub project: PathBuf,
    launcher: PathBuf,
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
        if geteuid().is_root() {
            for path in [scratch.path(), &launcher] {
                chown(path, Some(STAND_IN), Some(STAND_IN))?;
            }
            setgroups(&[])?;
            setgid(Gid::from_raw(STAND_IN))?;
            // The saved uid is for `with_all_rights`. A child loses it at exec.
            setresuid(Uid::from_raw(STAND_IN), Uid::from_raw(STAND_IN), Uid::from_raw(0))?;
        }
        let home = scratch.path().join("home");
        let user = Self { project: home.join("project"), home, launcher, _scratch: scratch };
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

    /// A command outside any jail, in the project, with a small environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let own = TOOLCHAINS.map(|name| format!("{}/{name}/bin:", self.home.display()));
        let mut command = Command::new(program);
        command
            .current_dir(&self.project)
            .stdin(Stdio::null())
            .env_clear()
            .env("HOME", &self.home)
            .env("LANG", "C.UTF-8")
            .env("PATH", own.concat() + "/usr/local/bin:/usr/bin:/bin");
        command
    }

    /// `agent-sandbox ARGUMENTS`: Cargo's build, unless `AGENT_SANDBOX_BIN` names another.
    pub fn jail(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.launcher);
        command.args(arguments);
        command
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
