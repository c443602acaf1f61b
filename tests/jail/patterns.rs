//! Path rules: patterns, optional paths and missing paths.

pub const CASES: &[crate::common::Case] = &[];
