//! What a jail could have written is not trusted outside.

pub const CASES: &[crate::common::Case] = &[];
