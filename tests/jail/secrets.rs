//! No real secret reaches a jail or a record.

pub const CASES: &[crate::common::Case] = &[];
