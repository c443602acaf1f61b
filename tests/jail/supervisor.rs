//! The supervisor keeps working, whatever its peers do.

pub const CASES: &[crate::common::Case] = &[];
