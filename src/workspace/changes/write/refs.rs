//! A repository's refs by name, whether they are loose or packed, and the edits that change them.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    edits::Edits,
    git_files::{Part, content, part_of},
};
use crate::{
    text::escaped,
    workspace::changes::{
        checkpoint::Checkpoint,
        store::{Store, StoreError},
    },
};

/// By name, such as `refs/heads/main`: an object's id, or `ref: ` and another name.
pub type Refs = BTreeMap<PathBuf, Vec<u8>>;

pub fn read(store: &Store, checkpoint: &Checkpoint, repository: &Path) -> Result<Refs, StoreError> {
    let mut refs = packed(&packed_text(store, checkpoint, repository)?);
    refs.extend(loose(store, checkpoint, repository)?);
    Ok(refs)
}

pub fn packed_text(
    store: &Store,
    checkpoint: &Checkpoint,
    repository: &Path,
) -> Result<Vec<u8>, StoreError> {
    Ok(content(store, checkpoint, &repository.join("packed-refs"))?.unwrap_or_default())
}

fn loose(store: &Store, checkpoint: &Checkpoint, repository: &Path) -> Result<Refs, StoreError> {
    let mut refs = Refs::new();
    for entry in checkpoint.below(&repository.join("refs")) {
        if let Ok(name) = entry.path.strip_prefix(repository)
            && part_of(name) == Part::Ref
            && let Some(text) = content(store, checkpoint, &entry.path)?
        {
            refs.insert(name.into(), text.trim_ascii().into());
        }
    }
    Ok(refs)
}

fn packed(text: &[u8]) -> Refs {
    let lines = text.split(|&byte| byte == b'\n').filter_map(packed_line);
    lines.map(|(name, id)| (name.into(), id.into())).collect()
}

/// A jail can write any name here, and a loose file may be made from it.
fn packed_line(line: &[u8]) -> Option<(&Path, &[u8])> {
    let (id, name) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    let name = Path::new(OsStr::from_bytes(name.trim_ascii()));
    is_valid_name(name).then_some((name, id))
}

/// The rules of `git check-ref-format`, for a name below `refs/`.
pub fn is_valid_name(name: &Path) -> bool {
    let bytes = name.as_os_str().as_bytes();
    let is_valid_part =
        |part: &[u8]| !part.is_empty() && !part.starts_with(b".") && !part.ends_with(b".lock");
    bytes.starts_with(b"refs/")
        && !bytes.ends_with(b".")
        && bytes.split(|&byte| byte == b'/').all(is_valid_part)
        && !bytes.windows(2).any(|pair| pair == b".." || pair == b"@{")
        && !bytes.iter().any(|byte| byte.is_ascii_control() || b" ~^:?*[\\".contains(byte))
}

/// Whether git could not keep `name` beside these refs, as with `a` beside `a/b`.
pub fn collides(refs: &Refs, name: &Path) -> bool {
    let mut later = refs.range(name.to_owned()..).filter(|(other, _)| *other != name);
    name.ancestors().skip(1).any(|above| refs.contains_key(above))
        || later.next().is_some_and(|(other, _)| other.starts_with(name))
}

/// A work tree's `HEAD`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// As in the file. Empty if there is none.
    pub text: Vec<u8>,
}

impl Head {
    pub fn read(
        store: &Store,
        checkpoint: &Checkpoint,
        git_dir: &Path,
    ) -> Result<Self, StoreError> {
        let text = content(store, checkpoint, &git_dir.join("HEAD"))?.unwrap_or_default();
        Ok(Self { text: text.trim_ascii().into() })
    }

    pub fn branch(&self) -> Option<&Path> {
        Some(OsStr::from_bytes(self.text.strip_prefix(b"ref:")?.trim_ascii()).as_ref())
    }

    /// `None` on a branch without a commit.
    pub fn commit<'a>(&'a self, refs: &'a Refs) -> Option<&'a [u8]> {
        match self.branch() {
            Some(branch) => refs.get(branch).map(Vec::as_slice),
            None => Some(&self.text[..]).filter(|text| !text.is_empty()),
        }
    }
}

/// Adds the edits after which the repository has exactly these `refs`. `packed-refs` becomes
/// `packed_text`, less the refs that go.
pub fn write(
    edits: &mut Edits,
    repository: &Path,
    refs: &Refs,
    packed_text: &[u8],
) -> Result<(), StoreError> {
    let (mut kept, mut is_kept) = (Vec::new(), true);
    for line in packed_text.split_inclusive(|&byte| byte == b'\n') {
        // A line with `^` belongs to the tag before it.
        if !line.starts_with(b"^") {
            is_kept = packed_line(line).is_none_or(|(name, _)| refs.contains_key(name));
        }
        kept.extend(line.iter().filter(|_| is_kept));
    }
    let file = repository.join("packed-refs");
    if kept.is_empty() {
        edits.set(&file, None);
    } else if kept != self::packed_text(edits.store, edits.now, repository)? {
        edits.set_below(repository, &file, &kept)?;
    }
    let (packed, loose) = (packed(&kept), loose(edits.store, edits.now, repository)?);
    for name in loose.keys().filter(|name| !refs.contains_key(*name)) {
        edits.wanted.entry(repository.join(name)).or_insert(None);
    }
    for (name, value) in refs {
        if loose.get(name).or(packed.get(name)) != Some(value) {
            edits.set_below(repository, &repository.join(name), &[value, &b"\n"[..]].concat())?;
        }
    }
    Ok(())
}

/// A line that says how a ref moves.
pub fn note(repository: &Path, name: &Path, old: Option<&[u8]>, new: Option<&[u8]>) -> String {
    let short = |value: Option<&[u8]>| match value {
        None => "nothing".into(),
        Some(other) if other.starts_with(b"ref:") => {
            escaped(OsStr::from_bytes(other[4..].trim_ascii())).to_string()
        }
        Some(id) => escaped(OsStr::from_bytes(&id[..id.len().min(10)])).to_string(),
    };
    let is_inner = repository.is_relative() && repository != Path::new(".git");
    let path = if is_inner { repository.join(name) } else { name.into() };
    format!("{}: from {} to {}", escaped(&path), short(old), short(new))
}
