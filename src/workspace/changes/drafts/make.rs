//! Makes a draft, or resumes one.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::fs::{FileType, renameat};

use super::{
    copy::Copier,
    draft::{self, Draft, FILES, MAKING, RECORD, is_at, remove_unfinished},
    error::DraftError,
    git_objects,
    outer_repository::{Borrower, OuterRepository},
    survey::{Scope, Survey, Surveyor},
    uncovered::{changed_at, uncovered_work},
};
use crate::{
    host::{Host, project::Project},
    policy::{Policy, draft::DraftChoice, files::Access},
    state::{Storage, scratch::remove_tree},
    sys::{
        dir::{Dir, Owner},
        random,
        read::paths_in,
    },
    text::{escaped, hex, quoted, say},
    workspace::changes::{
        account::hidden::Hidden,
        checkpoint::{Capture, Checkpoint, Source, capture, compare},
        store::{Reason, Store},
    },
};

/// A copy of more files than this is announced, as it takes a while.
const MANY_FILES: usize = 20_000;
/// The longest tick of the clock from which Linux takes the times of files.
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub struct Maker<'a> {
    pub host: &'a Host,
    pub policy: &'a Policy,
    pub project: &'a Project,
    /// The real path of the state directory.
    pub state_dir: &'a Path,
    /// The project's own.
    pub storage: &'a Storage,
    /// Whom root works for, if for another.
    pub works_for: Option<Owner>,
}

impl Maker<'_> {
    pub fn drafts_dir(&self) -> PathBuf {
        self.state_dir.join(self.storage.drafts())
    }

    /// What a new draft would borrow. It changes nothing.
    pub fn would_borrow(&self) -> Result<Vec<PathBuf>, DraftError> {
        Ok(self.survey(&self.root()?, "".as_ref(), false)?.borrowed)
    }

    /// Another run may make a draft of the same name meanwhile. That one is returned then.
    pub fn make(&self, choice: &DraftChoice) -> Result<Draft, DraftError> {
        let drafts_dir = self.drafts_dir();
        let store = &self.store()?;
        let claimed = self.create_drafts_dir().and_then(|()| {
            remove_abandoned(&drafts_dir, store);
            claim(&drafts_dir, choice)
        });
        let (name, making) =
            claimed.map_err(|error| DraftError::Storage(drafts_dir.clone(), error))?;
        if let Some(draft) = Draft::open(&drafts_dir, &name)? {
            return Ok(draft);
        }
        let dir = drafts_dir.join(&name);
        self.fill(name, &dir, store).inspect_err(|_| {
            // What is left has no record, and goes when the next draft is made.
            remove_unfinished(&dir, making, store).ok();
        })
    }

    /// Removes a draft that no jail uses, unless it holds work.
    pub fn remove_if_unchanged(&self, draft: Draft) -> Result<(), DraftError> {
        let (store, lock) = (self.store()?, draft.lock_idle()?);
        let (base, now) = draft.checkpoints(&store, self.host)?;
        if compare(&base, &now).is_empty() && uncovered_work(&draft, &base, &now).is_empty() {
            // What is left has no record, and goes when the next draft is made.
            draft.remove(lock, &store).ok();
        }
        Ok(())
    }

    fn store(&self) -> Result<Store, DraftError> {
        Ok(Store::open(self.state_dir, &self.project.path, self.policy.changes.limits())?)
    }

    fn create_drafts_dir(&self) -> io::Result<()> {
        let state = Dir::create(self.state_dir)?;
        state.make_dir(self.storage.project.parent().unwrap_or("".as_ref()))?;
        state.creating_for(self.works_for).make_dir(&self.storage.drafts()).map(drop)
    }

    fn root(&self) -> Result<Dir, DraftError> {
        let top = &self.project.path;
        Dir::real(top).map_err(|error| DraftError::Copy(top.clone(), error))
    }

    /// The paths in the project that the user has granted by name, relative to it.
    fn wanted(&self) -> Vec<PathBuf> {
        let written = self.policy.files.iter().filter(|rule| rule.access == Access::Write);
        let real = written.map(|rule| self.host.paths.resolve(&rule.path).path);
        let inside =
            real.filter_map(|path| path.strip_prefix(&self.project.path).ok().map(PathBuf::from));
        inside.filter(|path| path.file_name().is_some()).collect()
    }

    /// `start` is the whole project, or a directory that was borrowed.
    fn survey(&self, root: &Dir, start: &Path, leaves_out_git: bool) -> Result<Survey, DraftError> {
        let source = Source::project(self.host, &self.project.path);
        let hidden = Hidden::new(self.host, self.policy, &self.project.path, &[]);
        let wanted = &self.wanted();
        // The supervisor reads a secret's file from the draft.
        let is_secrets = |path: &Path| {
            let mut files = self.policy.secrets.iter().filter_map(|rule| rule.file.as_ref());
            files.any(|file| self.host.paths.resolve(file).path == self.project.path.join(path))
        };
        let is_hidden = &|path: &Path| {
            hidden.covers(path)
                && !wanted.iter().any(|it| it.starts_with(path))
                && !is_secrets(path)
        };
        let surveyor = Surveyor {
            is_hidden,
            root,
            top: &self.project.path,
            user_ignore: &source.user_ignore,
            wanted,
            leaves_out: &|path| leaves_out_git && path.as_os_str() == ".git",
        };
        let is_whole = start.as_os_str().is_empty();
        let scope =
            if is_whole { Scope::Rules(Vec::new()) } else { surveyor.scope_of_wanted(start) };
        surveyor.survey(start, scope)
    }

    fn fill(&self, name: String, dir: &Path, store: &Store) -> Result<Draft, DraftError> {
        let Self { host, project, .. } = self;
        let unusable = |error| DraftError::Storage(dir.into(), error);
        let is_hidden =
            |path: &Path| self.policy.is_hidden_by_user(path, |path| host.paths.resolve(path).path);
        let outer = OuterRepository::of(host, &project.path).filter(|it| !is_hidden(it.common()));
        let root = self.root()?;
        let survey = self.survey(&root, "".as_ref(), outer.is_some())?;
        let count: usize = survey.directories.iter().map(|(_, names)| names.len()).sum();
        if count > MANY_FILES && io::IsTerminal::is_terminal(&io::stderr()) {
            say(format_args!("copying {count} files into the draft `{name}`"));
        }

        let files = self.start_afresh(dir).map_err(unusable)?;
        let mut borrowers = self.borrowers(&survey);
        if let Some(outer) = &outer {
            borrowers.extend(outer.copy_into(&files, &is_hidden)?);
        }
        let borrowed = Copier::new(&root, &project.path, &files).copy(&survey)?;
        if let Some(outer) = &outer {
            outer.redirect_submodules(host, &project.path, &survey, &files).map_err(unusable)?;
        }
        let mut git_dirs = Vec::new();
        lend_objects(borrowers, dir, &files, &mut git_dirs)?;

        let source = draft::source(host, &project.path, &dir.join(FILES), &borrowed);
        let base = capture(store, &Capture::new(&source, Reason::Base))?.header.id;
        store.pin(&draft::pin_name(&name), &[base])?;
        let draft = Draft {
            name,
            id: hex(&random::<12>().map_err(unusable)?),
            dir: dir.into(),
            project: project.path.clone(),
            created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            base,
            borrowed,
            git_dirs,
            copied: Vec::new(),
        };
        draft.save().map_err(unusable)?;
        for path in &survey.emptied {
            say(format_args!(
                "{} is a big cache, so it starts empty in this draft; a new draft with --write {} would copy it",
                escaped(path),
                quoted(&self.as_typed(path))
            ));
        }
        Ok(draft)
    }

    /// Removes what a killed run has left of this draft, and returns its empty `files`.
    fn start_afresh(&self, dir: &Path) -> io::Result<Dir> {
        for path in paths_in(dir).filter(|path| path.is_dir()) {
            remove_tree(&path)?;
        }
        draft::forget_runs(dir);
        // The search for `.env` files must go on distrusting the ignore rules that jails wrote.
        let own = self.storage.clone().for_draft(&dir.join(FILES));
        let searched = |storage: &Storage| storage.search_cache(&self.project.path);
        let state = Dir::open(self.state_dir)?.creating_for(self.works_for);
        match state.read(&searched(self.storage), u32::MAX.into()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            read => state.write(&searched(&own), &read?, 0o600)?,
        }
        Dir::open(dir)?.creating_for(self.works_for).make_dir(FILES.as_ref())
    }

    fn borrowers(&self, survey: &Survey) -> Vec<Borrower> {
        let real = |git_dir: &Path| self.project.path.join(git_dir).join("objects");
        survey.git_dirs.iter().map(|git_dir| (git_dir.clone(), real(git_dir))).collect()
    }

    /// What the draft has borrowed so far, and the user now grants by name.
    pub fn wanted_of(&self, draft: &Draft) -> Vec<PathBuf> {
        let wanted = self.wanted();
        let is_wanted =
            |path: &&PathBuf| wanted.iter().any(|it| it.starts_with(path) || path.starts_with(it));
        draft.borrowed.iter().filter(is_wanted).cloned().collect()
    }

    /// Copies that into the draft, and adds it to the base. Until the record is saved, which comes
    /// last, all of it stays borrowed.
    pub fn copy_wanted(&self, draft: Draft) -> Result<Draft, DraftError> {
        let _lock = draft.lock_idle()?;
        // Another run may have done this before we had the lock.
        let mut draft = Draft::open(&self.drafts_dir(), &draft.name)?.unwrap_or(draft);
        let (wanted, staging) = (self.wanted_of(&draft), draft.dir.join("staging"));
        for path in &wanted {
            let copied = self.copy_borrowed(&mut draft, path, &staging);
            remove_tree(&staging).ok();
            copied?;
        }
        let (store, pin) = (&self.store()?, &draft::pin_name(&draft.name));
        let source = &draft::source(self.host, &draft.project, &draft.files(), &draft.borrowed);
        let paths = Vec::from_iter(wanted.iter().map(PathBuf::as_path));
        let base = Checkpoint::load(store, draft.base)?.fill_gaps(store, source, &paths, pin)?;
        draft.base = base.header.id;
        draft.save().map_err(|error| DraftError::Storage(draft.dir.clone(), error))?;
        // A jail's first write must get a later time than the copy.
        thread::sleep(CLOCK_TICK);
        Ok(draft)
    }

    /// The copy is made aside, since jails have had the draft's files.
    fn copy_borrowed(
        &self,
        draft: &mut Draft,
        path: &Path,
        staging: &Path,
    ) -> Result<(), DraftError> {
        let unusable = |error| DraftError::Storage(staging.into(), error);
        let (parent, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        let root = self.root()?;
        let survey = match root.stat(path).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Ok(FileType::Directory) => self.survey(&root, path, false)?,
            _ => Survey {
                directories: vec![(parent.into(), vec![name.into()])],
                ..Survey::default()
            },
        };
        remove_tree(staging).ok();
        let aside = Dir::create(staging).map_err(unusable)?.creating_for(self.works_for);
        let copy = aside.make_dir(FILES.as_ref()).map_err(unusable)?;
        let borrowed = Copier::new(&root, &self.project.path, &copy).copy(&survey)?;
        lend_objects(self.borrowers(&survey), &draft.dir, &copy, &mut draft.git_dirs)?;

        let move_in = || {
            let (from, to) = (copy.dir(parent)?, Dir::real(&draft.files())?.make_dir(parent)?);
            // The mount point goes. It is missing if an earlier attempt was killed here.
            renameat(&to, name, &aside, "mount-point").ok();
            match renameat(&from, name, &to, name) {
                // The project no longer has it.
                Err(rustix::io::Errno::NOENT) => {}
                moved => moved?,
            }
            // The rename has set these times, by the clock of the file system.
            let moved = to.stat(name.as_ref()).map_or(UNIX_EPOCH, |stat| changed_at(&stat));
            Ok(moved.max(changed_at(&rustix::fs::fstat(&to)?)))
        };
        draft.copied.push((path.into(), move_in().map_err(unusable)?));
        draft.borrowed.retain(|other| other != path);
        draft.borrowed.extend(borrowed);
        draft.borrowed.sort();
        Ok(())
    }

    /// A path in the project, as an option takes it from the current directory.
    fn as_typed(&self, path: &Path) -> PathBuf {
        let path = self.project.path.join(path);
        path.strip_prefix(&self.host.directory).map_or(path.clone(), PathBuf::from)
    }
}

fn lend_objects(
    borrowers: Vec<Borrower>,
    dir: &Path,
    files: &Dir,
    git_dirs: &mut Vec<PathBuf>,
) -> Result<(), DraftError> {
    for (git_dir, real) in borrowers {
        let kept = draft::objects_dir(dir, git_dirs.len());
        let lent = files.dir(&git_dir).and_then(|it| git_objects::lend(&real, &kept, &it));
        lent.map_err(|error| DraftError::Copy(real, error))?;
        git_dirs.push(git_dir);
    }
    Ok(())
}

/// Makes the draft's directory, and waits for whoever is making or removing a draft there.
fn claim(drafts_dir: &Path, choice: &DraftChoice) -> io::Result<(String, File)> {
    let mut number = 0;
    loop {
        number += 1;
        let name = choice.name().map_or_else(|| format!("draft-{number}"), String::from);
        let dir = drafts_dir.join(&name);
        match fs::create_dir(&dir) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) if *choice == DraftChoice::New => continue,
            _ => {}
        }
        match Dir::open(&dir).and_then(|dir| dir.lock(MAKING.as_ref())) {
            // It was taken for abandoned, or removed, before we had the lock.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !dir.is_symlink() => {}
            Ok(making) if !is_at(&making, &dir.join(MAKING)) => {}
            Ok(_) if *choice == DraftChoice::New && dir.join(RECORD).exists() => {}
            locked => return Ok((name, locked?)),
        }
    }
}

/// Removes the drafts whose making or removal was killed.
fn remove_abandoned(drafts_dir: &Path, store: &Store) {
    let is_unfinished = |dir: &PathBuf| dir.join(RECORD).try_exists().is_ok_and(|exists| !exists);
    for dir in paths_in(drafts_dir).filter(is_unfinished) {
        let Ok(making) = Dir::open(&dir).and_then(|dir| dir.append(MAKING.as_ref())) else {
            continue;
        };
        if making.try_lock().is_ok() && is_at(&making, &dir.join(MAKING)) && is_unfinished(&dir) {
            remove_unfinished(&dir, making, store).ok();
        }
    }
}
