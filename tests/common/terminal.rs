//! An interactive bash on a pseudo-terminal, driven as a person would.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetpgrp, tcsetwinsize};

use super::process::{Running, Stream, eventually};
use super::world::World;

const PROMPT: &str = "<prompt>";

/// In this shell `agent-sandbox` is the binary under test. The terminal echoes what is typed, so
/// a test expects text that its command line does not hold.
pub struct Terminal {
    keyboard: File,
    screen: Stream,
    shell: Running,
}

impl Terminal {
    /// A terminal of 24 rows and 80 columns, at its first prompt.
    pub fn open(world: &World) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let device = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        fchown(&device, Some(world.caller_ids().0), None).unwrap();
        let copy = || device.try_clone().unwrap();

        let mut bash = world.host("bash");
        let path = bash.get_envs().find(|(name, _)| *name == "PATH").unwrap().1.unwrap();
        let path = format!("{}:{}", path.to_str().unwrap(), world.path("launcher"));
        bash.args(["--norc", "--noprofile", "--noediting", "+H", "-b", "-i"])
            .envs([("PS1", PROMPT), ("TERM", "xterm"), ("HISTFILE", ""), ("PATH", &path)])
            .stdin(copy())
            .stdout(copy())
            .stderr(copy());
        // SAFETY: the closure makes one system call.
        unsafe { bash.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };

        let screen = Stream::follow(Some(keyboard.try_clone().unwrap()));
        let mut terminal = Self { keyboard, screen, shell: Running::new(&mut bash) };
        terminal.resize(24, 80);
        terminal.prompt();
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line at the shell's prompt, and passes over its echo.
    #[track_caller]
    pub fn enter(&mut self, line: &str) {
        self.press(&format!("{line}\r"));
        self.expect(line);
    }

    /// Enters a line, and returns what appears before the next prompt, trimmed and without CRs.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.enter(line);
        self.prompt().replace('\r', "").trim().to_owned()
    }

    #[track_caller]
    pub fn prompt(&mut self) -> String {
        self.expect(PROMPT)
    }

    /// Waits for `text` past the last match, and returns what came between the two.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let Some(between) = self.screen.seek(text) else {
            panic!("no {text:?} on the terminal, which shows:\n{}", self.screen.text())
        };
        between
    }

    /// Waits until a job has the terminal, and not the shell.
    #[track_caller]
    pub fn expect_foreground_job(&self) {
        let shell = self.shell.pid();
        let taken = eventually(|| tcgetpgrp(&self.keyboard).unwrap().as_raw_pid() != shell);
        assert!(taken, "the shell kept the terminal, which shows:\n{}", self.screen.text());
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.keyboard, size).unwrap();
    }
}

impl Drop for Terminal {
    /// Hangs up, which bash passes on to the jobs that a failed test left.
    fn drop(&mut self) {
        self.shell.signal(libc::SIGHUP);
        eventually(|| self.screen.ended());
    }
}
