//! The file names that a search reports.

use std::collections::HashSet;

use crate::policy::{dotenv, wildcard::glob_matches};

pub struct Names {
    /// In order, as the cache records them.
    pub all: Vec<String>,
    exact: HashSet<Vec<u8>>,
    patterns: Vec<String>,
}

impl Names {
    /// `.git`, the names of `.env` files, and `more`.
    pub fn new(more: &[&str]) -> Self {
        let all = [".git"].iter().chain(dotenv::NAMES).chain(more);
        let mut all = Vec::from_iter(all.map(|name| name.to_string()));
        all.sort();
        all.dedup();
        let (patterns, exact): (Vec<_>, Vec<_>) =
            all.iter().cloned().partition(|name| name.contains('*'));
        Self { all, exact: exact.into_iter().map(String::into_bytes).collect(), patterns }
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        self.exact.contains(name)
            || self.patterns.iter().any(|pattern| glob_matches(pattern.as_bytes(), name))
    }
}
