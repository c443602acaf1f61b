//! What keeps a draft from being applied.

use std::{collections::BTreeMap, path::PathBuf};

/// Each file or ref at which the two sides cannot be joined, with the reason.
pub type Conflicts = BTreeMap<PathBuf, String>;
