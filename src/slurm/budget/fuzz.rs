//! What must hold for any value that a jail gives to an option or to `scontrol`.

use super::{change::Change, words};
use crate::slurm::payload::Payload;

/// The arguments of `scontrol`, one on each line. Each is also read as every kind of value.
pub fn values(bytes: &[u8]) {
    let arguments =
        Vec::from_iter(String::from_utf8_lossy(bytes).lines().take(8).map(String::from));
    Change::parse(&arguments).ok();
    for text in &arguments {
        assert!(words::time_limit(text).is_none_or(|time| (60..=words::UNLIMITED).contains(&time)));
        assert!(
            words::array_tasks(text).is_none_or(|tasks| !tasks.is_empty() && tasks.is_sorted())
        );
        assert!(words::host_count(text) != Some(0));
        assert!(words::count(text).is_none_or(|count| words::greatest(text) == Some(count)));
        assert!(words::tracked_gpus(text).is_none_or(|gpus| gpus <= words::gpus(text)));
        words::megabytes(text);
    }
}

/// An administrator reads what any user has submitted.
pub fn payload(bytes: &[u8]) {
    let Ok(payload) = Payload::find(&String::from_utf8_lossy(bytes)) else { return };
    assert!(!payload.describe().to_string().contains(|c: char| c.is_control() && c != '\n'));
}
