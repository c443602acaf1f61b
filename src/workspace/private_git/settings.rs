//! Keeps one real settings file and the jail's copy of it in step.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{fs::renameat, io::Errno};
use serde::{Deserialize, Serialize};

use super::{
    addresses::Places,
    inputs::SETTINGS_NAME,
    keys::{Repository, Verdict, WORK_TREE_SETTINGS, are_all_carried, less_secrets},
    locked_file::{SettingsFile, lock_name},
    merge::{self, Outgoing},
    review::{Ask, is_accepted, say_list},
    stand_ins::{MAX_REMOVED, StandIns},
    store::{Store, Stores},
    table::{self, Table, changes, table_of, values},
};
use crate::{
    host::{
        git::config::{self, Setting},
        packages::without_logins,
    },
    sys::{
        dir::{Dir, Owner},
        read::paths_in,
    },
    text::{escaped, quoted, say},
};

/// git holds a lock for milliseconds, so one of this age was left by a git that was killed.
const STALE_LOCK: Duration = Duration::from_secs(5);
/// No more addresses are carried back while this many wait to be named.
const MAX_UNNAMED: usize = 1000;

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
struct Ledger {
    /// The real file less its secrets, as of the last merge.
    base: Table,
    /// The changes that hold in jails only, and that the user has heard of.
    told: Table,
    /// What is still to be said about each key. It is kept here in case the run is killed.
    unsaid: BTreeMap<String, String>,
    /// The addresses of the remotes that a jail has removed.
    removed: Table,
}

pub(super) struct SettingsCopy {
    path: PathBuf,
    /// Held open, as the user may rename the project during the run.
    git_dir: Dir,
    name: OsString,
    store: Store,
    works_for: Option<Owner>,
    /// The real settings at the start, with our own changes since.
    expected: Table,
    /// After an error, nothing is carried back until the end of the run.
    has_failed: bool,
}

impl SettingsCopy {
    /// Makes the copy, or brings it up to date. Call it before the jail's command starts.
    pub fn open(stores: &Stores, path: &Path, places: &Places) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let mut copy = Self {
            path: path.into(),
            git_dir: Dir::real(parent)?.creating_for(stores.works_for),
            name: name.into(),
            store: Store::open(stores, path)?,
            works_for: stores.works_for,
            expected: Table::new(),
            has_failed: false,
        };
        let _turn = copy.store.lock()?;
        copy.expected = table_of(&copy.read_real()?.settings);
        copy.repair()?;
        // The copy is usable. What cannot be merged now is tried again, and said at the end.
        copy.merge(places).ok();
        copy.say_unsaid()?;
        Ok(copy)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directories in which the real file and the copy change.
    pub fn dirs(&self) -> [&Dir; 2] {
        [&self.git_dir, &self.store.copy]
    }

    /// Merges without waiting. `WouldBlock` means that it should be tried again soon.
    pub fn sync(&mut self, places: &Places) -> io::Result<()> {
        let _turn = self.store.try_lock()?;
        self.merge(places).map(drop)
    }

    /// Whether `key` has changed in the real file during the run, and not by us.
    pub fn has_changed_outside(&self, key: &str) -> bool {
        let real = self.read_real().map(|file| table_of(&file.settings));
        !real.is_ok_and(|real| real.get(key) == self.expected.get(key))
    }

    /// The last merge of a run, and all that the user should hear of it. Returns the new keys that
    /// stay in the copy.
    pub fn finish(&mut self, places: &Places, ask: Ask) -> io::Result<Vec<String>> {
        let turn = self.store.lock()?;
        self.has_failed = false;
        let merged = self.repair().and_then(|()| self.merge_patiently(places));
        self.say_unsaid()?;
        self.name_outside_changes(places)?;
        let mut private = merged?;
        if values(&private, WORK_TREE_SETTINGS) == ["true"] && self.has_plain_work_trees(places) {
            self.write_real(
                &self.read_real()?,
                &Table::from_iter(private.remove_entry(WORK_TREE_SETTINGS)),
            )?;
            self.merge_patiently(places)?;
        }
        let mut ledger = self.ledger()?;
        let mut untold = private.clone();
        untold.retain(|key, new| ledger.told.get(key) != Some(new));
        if ledger.told != private {
            ledger.told = private;
            self.store.save(&ledger)?;
        }
        // Other runs must not wait for the user's answer.
        drop(turn);
        if untold.is_empty() || self.offer(&untold, ask)? {
            return Ok(Vec::new());
        }
        Ok(untold.keys().map(|key| without_logins(key)).collect())
    }

    /// Returns whether the user accepted them.
    fn offer(&mut self, private: &Table, ask: Ask) -> io::Result<bool> {
        let subject =
            format!("the jail changed these settings in its copy of {}", escaped(&self.path));
        let lines = private.iter().flat_map(|(key, new)| {
            let set = new.iter().map(|value| format!("{} = {}\n", quoted(key), quoted(value)));
            set.chain(new.is_empty().then(|| format!("{} is removed\n", quoted(key))))
        });
        if is_accepted(ask, &subject, &String::from_iter(lines)) {
            return self.write_real(&self.read_real()?, private).map(|()| true);
        }
        let git = format!("git config --file {}", quoted(&self.path));
        let commands = private.iter().flat_map(|(key, new)| {
            let (git, key) = (&git, quoted(key));
            let removal = new.is_empty().then(|| format!("{git} --unset-all {key}"));
            let options = std::iter::once("--replace-all").chain(std::iter::repeat("--add"));
            let set = options
                .zip(new)
                .map(move |(how, value)| format!("{git} {how} {key} {}", quoted(value)));
            set.chain(removal)
        });
        say_list(
            "these git settings hold in this project's jails only; if one is safe, set it outside too:",
            &Vec::from_iter(commands),
        );
        Ok(false)
    }

    fn read_real(&self) -> io::Result<SettingsFile> {
        SettingsFile::read(&self.git_dir, &self.name)
    }

    fn read_copy(&self) -> io::Result<SettingsFile> {
        SettingsFile::read(&self.store.copy, SETTINGS_NAME.as_ref())
    }

    fn git_dir_path(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn ledger(&self) -> io::Result<Ledger> {
        self.store.ledger().ok_or(io::Error::other("the note on its copy is damaged"))
    }

    /// Makes a new copy unless there is a usable one. What is in its place is kept under another name.
    fn repair(&self) -> io::Result<()> {
        let dir = &self.store.copy;
        let lock = lock_name(SETTINGS_NAME.as_ref());
        let problem = match (self.read_copy(), self.ledger()) {
            (Ok(_), Ok(_)) => {
                if dir.stat(lock.as_ref()).is_ok_and(|found| is_stale(found.st_mtime as _)) {
                    set_aside(dir, &lock)?;
                }
                return Ok(());
            }
            (Err(error), _) | (_, Err(error)) => error,
        };
        dir.open_up()?;
        if let Ok(name) = set_aside(dir, SETTINGS_NAME.as_ref()) {
            say(format_args!(
                "the jail's copy of {} is unusable ({problem}), so it was made anew; the old one is {}",
                escaped(&self.path),
                escaped(&self.store.copy_path.join(name))
            ));
        }
        let shown = less_secrets(&self.read_real()?.settings);
        let ledger = Ledger { base: table_of(&shown), ..self.ledger().unwrap_or_default() };
        // The ledger first: without a copy, the next run starts over.
        self.store.save(&ledger)?;
        dir.write(SETTINGS_NAME.as_ref(), config::write(&shown).as_bytes(), 0o600)
    }

    fn merge_patiently(&mut self, places: &Places) -> io::Result<Table> {
        for _ in 0..50 {
            match self.merge(places) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                result => return result,
            }
        }
        let lock = self.path.with_file_name(lock_name(&self.name));
        Err(io::Error::other(format!(
            "it is locked; if no git is running, remove {}",
            quoted(&lock)
        )))
    }

    /// Returns the jail's changes that stay private. The caller holds the store's lock.
    fn merge(&mut self, places: &Places) -> io::Result<Table> {
        let (mut ledger, real) = (self.ledger()?, self.read_real()?);
        let (settings, shown) = (table_of(&real.settings), less_secrets(&real.settings));
        let copy = self.bring_in(&mut ledger, &shown)?;
        let git_dir = self.git_dir_path().to_owned();
        let stand_ins = StandIns::new(&git_dir, &settings);
        if self.put_back_remotes(&mut ledger, &real, &stand_ins)? {
            return self.merge(places);
        }
        let room = MAX_REMOVED.saturating_sub(ledger.removed.len());
        let Outgoing { carried, addresses, private } =
            merge::outgoing(&git_dir, places, &settings, &ledger.base, &copy, &stand_ins, room);
        if carried.is_empty() || self.has_failed {
            return Ok(private);
        } else if ledger.unsaid.len() + addresses.len() > MAX_UNNAMED {
            return Err(io::Error::other("the jail changed too many addresses"));
        }
        for key in &addresses {
            let (old, new) = (values(&ledger.base, key), values(&carried, key));
            if new.is_empty() && merge::remote_of(key).is_some() {
                ledger.removed.insert(key.clone(), old.into());
            }
            ledger.unsaid.insert(key.clone(), describe_address(key, new));
        }
        // Before the real file changes, so that no address can stay unnamed.
        self.store.save(&ledger)?;
        self.write_real(&real, &carried)?;
        let mut written = real.settings;
        written.retain(|setting| !carried.contains_key(&setting.key));
        written.extend(
            carried.iter().flat_map(|(key, new)| new.iter().map(|it| Setting::new(key, it))),
        );
        ledger.base = table_of(&less_secrets(&written));
        self.store.save(&ledger)?;
        Ok(private)
    }

    /// Gives the copy what has changed outside, and returns its settings.
    fn bring_in(&self, ledger: &mut Ledger, shown: &[Setting]) -> io::Result<Table> {
        let (file, base) = (self.read_copy()?, table_of(shown));
        let mut copy = table_of(&file.settings);
        if base == ledger.base {
            return Ok(copy);
        }
        let incoming = merge::incoming(&ledger.base, &base, &copy);
        if !incoming.changes.is_empty() {
            // A fresh text also has the real file's order, which decides what an include overrides.
            let text = match copy == ledger.base {
                true => config::write(shown),
                false => edited(&file, &incoming.changes)?,
            };
            file.lock(&self.store.copy, SETTINGS_NAME.as_ref())?.replace(&text)?;
        }
        for key in incoming.conflicts {
            let lost = Vec::from_iter(values(&copy, &key).iter().map(quoted)).join(" ");
            let note =
                format!("{} changed outside too, which replaces the jail's {lost}", quoted(&key));
            ledger.unsaid.entry(key).or_insert(note);
        }
        table::apply(&mut copy, &incoming.changes);
        ledger.base = base;
        self.store.save(ledger)?;
        Ok(copy)
    }

    /// Restores each remote that a jail removed, if something else might now answer to its name.
    /// Returns whether there was one.
    fn put_back_remotes(
        &mut self,
        ledger: &mut Ledger,
        real: &SettingsFile,
        stand_ins: &StandIns,
    ) -> io::Result<bool> {
        let is_replaced = |key: &String, _: &mut _| {
            merge::remote_of(key).is_some_and(|name| stand_ins.has_one_for(name))
                && real.settings.iter().all(|setting| setting.key != *key)
        };
        let restored = Table::from_iter(ledger.removed.extract_if(.., is_replaced));
        if restored.is_empty() || self.has_failed {
            ledger.removed.extend(restored);
            return Ok(false);
        }
        self.write_real(real, &restored)?;
        for key in restored.into_keys() {
            let note = format!(
                "{} is back, as git might take a file of that name for the remote",
                quoted(&key)
            );
            ledger.unsaid.insert(key, note);
        }
        self.store.save(ledger).map(|()| true)
    }

    fn write_real(&mut self, real: &SettingsFile, changes: &Table) -> io::Result<()> {
        let written = edited(real, changes).and_then(|text| {
            real.lock(&self.git_dir, &self.name)?.overwrite(&real.text, &text, self.works_for)
        });
        match &written {
            Ok(()) => table::apply(&mut self.expected, changes),
            Err(error) => self.has_failed = error.kind() != io::ErrorKind::WouldBlock,
        }
        written
    }

    /// Whether each `config.worktree` of this repository has only settings that would be carried back.
    fn has_plain_work_trees(&self, places: &Places) -> bool {
        let git_dir = self.git_dir_path();
        let linked = git_dir.join("worktrees");
        let is_missing = |error: io::Error| error.kind() == io::ErrorKind::NotFound;
        let is_plain = |dir: PathBuf| match Dir::real(&dir)
            .and_then(|it| SettingsFile::read(&it, "config.worktree".as_ref()))
        {
            Ok(file) => are_all_carried(&file.settings, &dir, places),
            Err(error) => is_missing(error),
        };
        linked.read_dir().map_or_else(is_missing, |_| true)
            && paths_in(&linked).chain([git_dir.into()]).all(is_plain)
    }

    fn say_unsaid(&self) -> io::Result<()> {
        let mut ledger = self.ledger()?;
        if ledger.unsaid.is_empty() {
            return Ok(());
        }
        let lines = Vec::from_iter(std::mem::take(&mut ledger.unsaid).into_values());
        // All of them, or a jail could hide one address among many.
        say(format_args!("a jail changed {}:\n{}", escaped(&self.path), lines.join("\n")));
        self.store.save(&ledger)
    }

    /// A save from outside takes the mount off the real file for a moment, in which a jail can write
    /// it. We cannot tell who did, so each new setting that may run something is named.
    fn name_outside_changes(&self, places: &Places) -> io::Result<()> {
        let settings = table_of(&self.read_real()?.settings);
        let repository = Repository { git_dir: self.git_dir_path(), settings: &settings, places };
        let changed = changes(&self.expected, &settings);
        let risky = changed
            .iter()
            .filter(|(key, new)| !new.is_empty() && repository.judge(key, new) == Verdict::Private);
        say_list(
            &format!(
                "these were set in the real {} during the run; check any that you did not set:",
                escaped(&self.path)
            ),
            &Vec::from_iter(risky.map(|(key, _)| quoted(&without_logins(key)))),
        );
        Ok(())
    }
}

fn edited(file: &SettingsFile, changes: &Table) -> io::Result<String> {
    table::edit(&file.text, changes).ok_or(io::Error::other("its text cannot be edited safely"))
}

fn describe_address(key: &str, addresses: &[String]) -> String {
    let addresses = Vec::from_iter(addresses.iter().map(|it| quoted(&without_logins(it))));
    match addresses.is_empty() {
        true => format!("{} is removed", quoted(key)),
        false => format!("{} is now {}", quoted(key), addresses.join(" and ")),
    }
}

fn is_stale(modified: i64) -> bool {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    now.abs_diff(modified) > STALE_LOCK.as_secs()
}

/// Renames an entry of any kind, and returns its new name.
fn set_aside(dir: &Dir, name: &OsStr) -> io::Result<OsString> {
    let mut new_name = name.to_owned();
    new_name.push(format!(".old-{}", crate::text::hex(&crate::sys::random::<3>()?)));
    renameat(dir, name, dir, &new_name)?;
    Ok(new_name)
}
