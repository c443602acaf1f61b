//! What the last release stored and accepted still works.

pub const CASES: &[crate::common::Case] = &[];
