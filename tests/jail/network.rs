//! Allowed connections and brokered keys, against the test's own servers.

pub const CASES: &[crate::common::Case] = &[];
