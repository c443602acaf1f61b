//! Reads and changes a settings file under git's own protocol, in which `NAME.lock` is the lock.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
};

use rustix::fs::{Mode, OFlags, openat, renameat};

use crate::{
    host::git::config::{self, Setting},
    sys::dir::{Dir, Owner},
};

/// The most that the guard reads of a settings file.
const MAX_SIZE: u64 = 1 << 20;

pub struct SettingsFile {
    pub text: String,
    pub settings: Vec<Setting>,
}

impl SettingsFile {
    pub fn read(dir: &Dir, name: &OsStr) -> io::Result<Self> {
        let text = String::from_utf8(dir.read(name.as_ref(), MAX_SIZE)?)
            .map_err(|_| io::Error::other("it is not UTF-8 text"))?;
        let settings = config::parse(&text).ok_or(io::Error::other("it cannot be parsed"))?;
        Ok(Self { text, settings })
    }

    /// Takes the lock. Fails with `WouldBlock` if git has it, or has changed the file since it was read.
    pub(super) fn lock<'a>(&self, dir: &'a Dir, name: &'a OsStr) -> io::Result<Lock<'a>> {
        let file = match dir.create_new(&lock_name(name), 0o600) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            created => created?,
        };
        let lock = Lock { dir, name, file, is_held: true };
        if dir.read(name.as_ref(), MAX_SIZE)? != self.text.as_bytes() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(lock)
    }
}

pub(super) fn lock_name(name: &OsStr) -> OsString {
    let mut lock = name.to_owned();
    lock.push(".lock");
    lock
}

pub(super) struct Lock<'a> {
    dir: &'a Dir,
    name: &'a OsStr,
    file: File,
    is_held: bool,
}

impl Lock<'_> {
    /// Replaces the file by renaming, as git does.
    pub fn replace(mut self, text: &str) -> io::Result<()> {
        self.file.write_all(text.as_bytes())?;
        renameat(self.dir, lock_name(self.name), self.dir, self.name)?;
        self.is_held = false;
        Ok(())
    }

    /// Changes the file in place. A rename would take the mount off it in every jail, and a jail
    /// could write the real file until the mount was back.
    pub fn overwrite(mut self, old: &str, new: &str, works_for: Option<Owner>) -> io::Result<()> {
        if new.len() > old.len() && new.len() as u64 > MAX_SIZE / 2 {
            return Err(io::Error::other("it would grow too large"));
        }
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(openat(self.dir, self.name, flags, Mode::empty())?);
        let found = file.metadata()?;
        if !found.is_file() || found.nlink() != 1 {
            return Err(io::Error::other("it has a second name, which would change too"));
        } else if works_for.is_some_and(|owner| owner.uid != found.uid()) {
            return Err(io::Error::other("it is not the project owner's file"));
        }
        // If we die while writing, the lock file is left with the whole text.
        self.file.write_all(new.as_bytes())?;
        // Blank lines fill up a shorter text, so that no reader finds the end of the old one.
        let padded = new.to_owned() + &"\n".repeat(old.len().saturating_sub(new.len()));
        if let Err(error) = file.write_all_at(padded.as_bytes(), 0) {
            file.write_all_at(old.as_bytes(), 0)?;
            file.set_len(old.len() as u64)?;
            return Err(error);
        }
        file.set_len(new.len() as u64)
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        if self.is_held {
            // If it stays, git names it to the user.
            self.dir.remove(lock_name(self.name).as_ref()).ok();
        }
    }
}
