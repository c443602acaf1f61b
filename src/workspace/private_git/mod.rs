//! A jail's private, writable copies of a repository's settings and hooks.
//!
//! What the user changes outside arrives in the copies. Of the jail's changes, the settings that
//! run nothing are carried back at once. The rest holds in this project's jails only, and is
//! offered for review at exit.

pub mod addresses;
pub mod hook_files;
mod hooks;
pub mod inputs;
pub mod keys;
pub mod locked_file;
mod merge;
mod review;
mod settings;
mod stand_ins;
pub mod store;
mod table;
pub mod watch;

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    records::{Record, event::Event},
    sys::read::read_real,
    text::{escaped, say},
};
use addresses::Places;
use hooks::HooksCopy;
use inputs::PrivateFiles;
use review::Ask;
use settings::SettingsCopy;
use store::Stores;
use watch::Watch;

/// How many hooks or settings of one copy the record names.
const MAX_RECORDED: usize = 100;

/// After the undo of a removed repository, its hooks belong in the jails' copy again too.
pub fn bring_back_hooks(stores: &Stores, hooks: &Path) -> io::Result<()> {
    HooksCopy::forget_removals(stores, hooks)
}

pub struct PrivateGit<'a> {
    stores: Stores<'a>,
    places: Places<'a>,
    settings: Vec<SettingsCopy>,
    hooks: Vec<HooksCopy>,
    missing_hooks: Vec<PathBuf>,
}

impl<'a> PrivateGit<'a> {
    /// Brings the copies up to date, which also completes the work of a run that was killed.
    pub fn start(files: &PrivateFiles, stores: Stores<'a>, places: Places<'a>) -> io::Result<Self> {
        let (settings, hooks, missing_hooks) = Default::default();
        let mut copies = Self { stores, places, settings, hooks, missing_hooks };
        copies.add(files).map(|()| copies)
    }

    /// The same for more files, which the jail gets during the run.
    pub fn add(&mut self, files: &PrivateFiles) -> io::Result<()> {
        let about = |path: &Path, error| io::Error::other(format!("{}: {error}", escaped(path)));
        for path in &files.settings {
            let copy = SettingsCopy::open(&self.stores, path, &self.places);
            self.settings.retain(|other| other.path() != path);
            self.settings.push(copy.map_err(|error| about(path, error))?);
        }
        for path in &files.hooks {
            let copy = HooksCopy::open(&self.stores, path);
            self.hooks.retain(|other| other.path() != path);
            self.hooks.push(copy.map_err(|error| about(path, error))?);
        }
        self.missing_hooks.extend(files.missing_hooks.iter().cloned());
        Ok(())
    }

    pub fn watch(&self) -> Watch {
        let mut watch = Watch::default();
        watch.renew(&self.settings, &self.hooks);
        if watch.fd().is_some() {
            // Something may have changed before the watch began.
            watch.retry_soon();
        }
        watch
    }

    /// Merges what has changed, without waiting. An error that lasts is said at the end of the run.
    pub fn step(&mut self, watch: &mut Watch, is_ready: bool) {
        let changed = watch.take_changes(is_ready);
        let mut results = Vec::new();
        if changed.hooks {
            watch.renew(&self.settings, &self.hooks);
            results.extend(self.hooks.iter().map(HooksCopy::sync));
        }
        if changed.settings {
            results.extend(self.settings.iter_mut().map(|copy| copy.sync(&self.places)));
        }
        if results
            .into_iter()
            .filter_map(Result::err)
            .any(|it| it.kind() == io::ErrorKind::WouldBlock)
        {
            watch.retry_soon();
        }
    }

    /// Call it before the guard's check at exit, which would take husky's new files for traps.
    pub fn adopt_new_hooks(&mut self) {
        // Then the user has installed husky outside.
        if self.missing_hooks.is_empty()
            || self.settings.iter().any(|copy| copy.has_changed_outside("core.hookspath"))
        {
            return;
        }
        let is_huskys = |dir: &&PathBuf| {
            read_real(&dir.join(".gitignore"), 8).is_ok_and(|text| text.trim_ascii() == b"*")
                && !hook_files::is_tracked(dir, self.places.is_writable)
        };
        // What cannot be moved is left to the guard.
        let adopted = self.missing_hooks.iter().filter(is_huskys);
        self.hooks.extend(adopted.flat_map(|dir| HooksCopy::adopt(&self.stores, dir)));
    }

    /// Call it after the guard's check, which would undo the hooks that the user accepts here.
    pub fn finish(mut self, record: &Record, ask: Ask) {
        let note = |path: &Path, names: Vec<String>| {
            let names = names.iter().take(MAX_RECORDED).map(|name| format!("{name:.200}"));
            let (path, names) = (path.to_string_lossy().into(), Vec::from_iter(names));
            if !names.is_empty() {
                record.write(Event::GitCopy { path, names });
            }
        };
        for copy in &mut self.settings {
            match copy.finish(&self.places, ask) {
                Ok(keys) => note(copy.path(), keys),
                Err(error) => say(format_args!(
                    "{} may lack the jail's changes, which the next run tries again: {error}",
                    escaped(copy.path())
                )),
            }
        }
        for copy in &self.hooks {
            match copy.finish(ask) {
                Ok(hooks) => note(copy.path(), hooks),
                Err(error) => say(format_args!(
                    "cannot compare {} with the jail's copy: {error}",
                    escaped(copy.path())
                )),
            }
        }
    }
}
