//! Looks for versions of files in a repository's commits, from the newest back.

use std::{
    collections::{BinaryHeap, HashSet},
    io,
    path::Path,
};

use super::{
    id::{Hash, ObjectId},
    store::{Objects, TreeEntry},
    tips::Tips,
};

/// A file as it is in the work tree.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    /// Relative to the work tree.
    pub path: &'a Path,
    /// For a link, its target.
    pub content: &'a [u8],
    pub kind: FileKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// Matches a committed file of either mode.
    File,
    Link,
    /// Matches a commit that has nothing at the path.
    Absent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Yes,
    No,
    /// Says why, in text that is safe to print.
    Unknown(String),
}

/// A version that has not been found yet.
struct Sought<'a> {
    /// Its place among the answers.
    place: usize,
    version: Version<'a>,
    blobs: Vec<ObjectId>,
    /// The trees that lack it, each with its depth on the path. Most commits share them.
    searched: HashSet<(usize, ObjectId)>,
}

/// For each version, whether a commit holds it at its path.
pub(super) fn search(
    objects: &mut Objects,
    hash: Hash,
    tips: &Tips,
    versions: &[Version],
) -> Vec<Answer> {
    let mut sought = Vec::new();
    let mut answers = vec![Answer::No; versions.len()];
    for (place, &version) in versions.iter().enumerate() {
        let blobs = match version.kind {
            FileKind::Link => vec![hash.id_of("blob", version.content)],
            _ => hash.blobs_for(version.content),
        };
        // An edit that was never staged has no blob, which saves reading the whole history.
        if version.kind == FileKind::Absent
            || blobs.iter().any(|&id| !matches!(objects.blob(id), Ok(None)))
        {
            sought.push(Sought { place, version, blobs, searched: HashSet::new() });
        }
    }
    if let Err(error) = walk(objects, tips, &mut sought, &mut answers) {
        for Sought { place, .. } in sought {
            answers[place] = Answer::Unknown(error.to_string());
        }
    }
    answers
}

/// Takes out of `sought` what it finds.
fn walk(
    objects: &mut Objects,
    tips: &Tips,
    sought: &mut Vec<Sought>,
    answers: &mut [Answer],
) -> io::Result<()> {
    // By the time of the commit that led to each. The tips come first, in their order.
    let mut queue: BinaryHeap<_> =
        tips.0.iter().zip(0..).map(|(&id, place)| (i64::MAX - place, id)).collect();
    let mut seen: HashSet<_> = tips.0.iter().copied().collect();
    while !sought.is_empty()
        && let Some((_, id)) = queue.pop()
    {
        let Some(commit) = objects.commit(id)? else { continue };
        let mut top = None;
        for one in sought.iter_mut() {
            if one.is_in(objects, commit.tree, &mut top)? {
                answers[one.place] = Answer::Yes;
            }
        }
        sought.retain(|one| answers[one.place] != Answer::Yes);
        let new = commit.parents.into_iter().filter(|&parent| seen.insert(parent));
        queue.extend(new.map(|parent| (commit.time, parent)));
    }
    Ok(())
}

impl Sought<'_> {
    /// `top` keeps the entries of the commit's own tree, which every version needs.
    fn is_in(
        &mut self,
        objects: &mut Objects,
        tree: ObjectId,
        top: &mut Option<Vec<TreeEntry>>,
    ) -> io::Result<bool> {
        let mut entry = TreeEntry { name: "".into(), mode: libc::S_IFDIR, id: tree };
        for (level, name) in self.version.path.iter().enumerate() {
            if !entry.is_tree() {
                return Ok(self.version.kind == FileKind::Absent);
            }
            if !self.searched.insert((level, entry.id)) {
                return Ok(false);
            }
            let entries = match (level, &*top) {
                (0, Some(entries)) => entries,
                (0, None) => top.insert(objects.tree(entry.id)?),
                _ => &objects.tree(entry.id)?,
            };
            match entries.iter().find(|entry| entry.name == name) {
                Some(found) => entry = found.clone(),
                None => return Ok(self.version.kind == FileKind::Absent),
            }
        }
        let is_same_kind = matches!(
            (self.version.kind, entry.mode & libc::S_IFMT),
            (FileKind::File, libc::S_IFREG) | (FileKind::Link, libc::S_IFLNK)
        );
        Ok(is_same_kind && self.blobs.contains(&entry.id))
    }
}
