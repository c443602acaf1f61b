//! A quick hash for telling that something on the host has changed.

use std::hash::{DefaultHasher, Hash, Hasher};

/// It resists no attacker, and may differ after an upgrade. Use it only for the user's own data,
/// and where a false difference costs no more than a second look.
pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
