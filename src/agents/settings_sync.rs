//! Keeps copies of the user's settings in private storage, where a jail may edit them.

use std::{
    io,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use crate::{
    state::path_list_format::Fields,
    sys::dir::Dir,
    text::{escaped, hex},
};

/// Brings `copies`, whose paths are relative to `dir`, up to date. `ledger` says what was copied
/// last, so when nothing has changed only that is read. Returns what to tell the user.
/// The ledger's entries for which `is_anothers` holds are left as they are.
pub fn update(
    dir: &Dir,
    ledger: &Path,
    copies: &[(PathBuf, Vec<u8>)],
    is_anothers: fn(&Path) -> bool,
) -> io::Result<Vec<String>> {
    let digest = |content: &[u8]| PathBuf::from(hex(&Sha256::digest(content)[..8]));
    let updated = |before: &Fields| {
        let mut now = Fields::default();
        let ours = copies.iter().map(|(path, content)| (path.as_path(), digest(content)));
        let others = before.all(b'p').zip(before.all(b'd')).filter(|(path, _)| is_anothers(path));
        for (path, digest) in ours.chain(others.map(|(path, digest)| (path, digest.into()))) {
            now.push(b'p', path);
            now.push(b'd', digest);
        }
        now
    };
    let read = || dir.read(ledger, 1 << 20).map_or_else(|_| Fields::default(), Fields);
    let before = read();
    if updated(&before).0 == before.0 {
        return Ok(Vec::new());
    }
    // Without the lock, a second launch could replace a copy that the first is about to mount.
    let _lock = dir.lock(ledger.with_added_extension("lock").as_os_str())?;
    let before = read();
    let last: Vec<_> = before.all(b'p').zip(before.all(b'd')).collect();
    let present =
        |path| dir.stat(path).ok().map(|_| digest(&dir.read(path, 1 << 22).unwrap_or_default()));
    for &(path, copied) in
        last.iter().filter(|(path, _)| copies.iter().all(|(wanted, _)| wanted != path))
    {
        if !is_anothers(path) && present(path).as_deref() == Some(copied) {
            dir.remove(path)?;
        }
    }
    let mut notices = Vec::new();
    for (path, content) in copies {
        let (copied, wanted) = (
            last.iter().find(|(last, _)| last == path).map(|(_, copied)| *copied),
            digest(content),
        );
        match present(path) {
            _ if copied == Some(&wanted) => {}
            Some(found) if found == wanted => {}
            Some(found) if Some(found.as_path()) != copied => {
                let beside = path.with_added_extension("from-host");
                dir.write(&beside, content, 0o600)?;
                notices.push(format!(
                    "{} has changed both in the jail and on the host; the host's is beside it, as {}",
                    escaped(path.file_name().unwrap_or_default()), escaped(beside.file_name().unwrap_or_default())
                ));
            }
            _ => dir.write(path, content, 0o600)?,
        }
    }
    dir.write(ledger, &updated(&before).0, 0o600)?;
    Ok(notices)
}
