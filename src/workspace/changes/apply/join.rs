//! Decides where the project's refs and `HEAD` go, given how the draft has moved its own.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use super::{conflicts::Conflicts, import::Import, state::State};
use crate::{
    text::escaped,
    workspace::{changes::write::refs, objects::ObjectId},
};

/// One repository in the draft at its start and now, and in the project.
pub(super) struct Join<'a> {
    pub import: &'a Import<'a>,
    /// The draft's name.
    pub draft: &'a str,
    /// The git directory, relative to the draft.
    pub dir: &'a Path,
    pub base: &'a State,
    pub work: &'a State,
    pub now: &'a State,
}

impl Join<'_> {
    /// The project's refs and `HEAD` after the apply. `notes` gets what the user should know first.
    pub fn result(
        &self,
        moved: Vec<(PathBuf, ObjectId)>,
        notes: &mut Vec<String>,
        conflicts: &mut Conflicts,
    ) -> io::Result<State> {
        let mut result = self.now.clone();
        for (name, id) in moved {
            match self.join(&name, id, notes)? {
                Ok(id) => drop(result.refs.insert(name, id.to_string().into())),
                Err(words) => drop(conflicts.insert(name, words)),
            }
        }
        if conflicts.is_empty() {
            self.move_head(&mut result, conflicts)?;
        }
        if let Some(name) = self.work.head.branch().filter(|_| self.work.head != result.head) {
            notes.push(format!(
                "the project does not switch to {}, which the draft is on",
                self.shown(name)
            ));
        }
        Ok(result)
    }

    /// A branch in words, with its repository if that is an inner one.
    fn shown(&self, name: &Path) -> String {
        let name = escaped(short_name(name));
        if self.dir == Path::new(".git") {
            name.to_string()
        } else {
            format!("{name} of {}", escaped(self.dir))
        }
    }

    /// The project's `HEAD` follows the draft's, unless the user has moved it, or the branch that it would go to.
    fn move_head(&self, result: &mut State, conflicts: &mut Conflicts) -> io::Result<()> {
        let Self { import, base, work, now, .. } = *self;
        let is_unmoved = now.head == base.head && now.commit() == base.commit();
        let is_usable = match work.head.branch() {
            Some(name) => {
                name.starts_with("refs/heads")
                    && refs::is_valid_name(name)
                    && result.id(name).is_some_and(|id| Some(id) == work.commit())
            }
            None => work.commit().map_or(Ok(false), |id| import.is_commit(id))?,
        };
        if is_unmoved && is_usable {
            result.head = work.head.clone();
        } else if let Some(id) =
            work.commit().filter(|_| work.head.branch().is_none() && work.head != base.head)
            && !import.only_behind(id, result.ids().chain(now.commit()))?.is_empty()
        {
            let words = "the draft has commits on no branch, and the project's HEAD has moved; give them one in the draft, with `git switch -c NAME`";
            conflicts.insert(self.dir.join("HEAD"), words.into());
        }
        Ok(())
    }

    /// Where a ref belongs that the draft moved to `work`, or else the conflict.
    fn join(
        &self,
        name: &Path,
        work: ObjectId,
        notes: &mut Vec<String>,
    ) -> io::Result<Result<ObjectId, String>> {
        let (import, base, now) = (self.import, self.base.id(name), self.now.id(name));
        let is_branch = name.starts_with("refs/heads");
        if is_branch && !import.is_commit(work)? {
            return Ok(Err("in the draft it is no commit".into()));
        }
        let Some(now) = now.filter(|now| *now != work) else { return Ok(Ok(work)) };
        if !is_branch {
            return Ok(if Some(now) == base { Ok(work) } else { Err("both set this tag".into()) });
        }
        let (draft, branch, shown) = (self.draft, escaped(short_name(name)), self.shown(name));
        let dropped_by =
            |tip| base.map_or(Ok(BTreeSet::new()), |base| import.only_behind(base, [tip]));
        let dropped = dropped_by(work)?;
        if Some(now) == base {
            if !dropped.is_empty() {
                notes.push(format!(
                    "{shown} loses {} of its commits, which the draft dropped or rewrote",
                    dropped.len()
                ));
            }
            return Ok(Ok(work));
        }
        let remedy = format!(
            "to get the draft's as a branch of its own, run `git branch -m {branch} {branch}-{draft}` in the draft"
        );
        // A merge would bring back the commits that only one side has dropped.
        let dropped_here = dropped_by(now)?;
        if dropped != dropped_here {
            let (rewriter, other) = if dropped_here.is_subset(&dropped) {
                ("draft", "project")
            } else {
                ("project", "draft")
            };
            return Ok(Err(format!(
                "the {rewriter} has dropped or rewritten commits that the {other} builds on; {remedy}"
            )));
        } else if import.is_ancestor(now, work)? {
            return Ok(Ok(work));
        } else if import.is_ancestor(work, now)? {
            return Ok(Ok(now));
        }
        let merged = import.merge(now, work, &format!("Merge draft '{draft}'"))?;
        notes.push(format!("{shown} gets a merge commit, as both sides have added commits to it"));
        Ok(merged.map_err(|files| {
            let files = Vec::from_iter(files.iter().map(|file| escaped(file).to_string()));
            format!("the commits of both conflict in {}; {remedy}", files.join(", "))
        }))
    }
}

fn short_name(name: &Path) -> &Path {
    name.strip_prefix("refs/heads").unwrap_or(name)
}
