//! Removes the copies of files that the host no longer has.

use super::{
    context::Seeding,
    file::Existing,
    manifest::{Base, Manifest},
    notices::Notices,
    settings::withdraw_settings,
};
use crate::policy::settings_format::Format;

/// Takes back what the host no longer has, as far as the jail has left it alone.
pub fn withdraw(
    seeding: &Seeding,
    manifest: &mut Manifest,
    unwalked: &[u64],
    notices: &mut Notices,
) {
    let state = seeding.state;
    manifest.copies.retain(|to, copied| {
        if copied.found || unwalked.contains(&copied.seed) {
            return true;
        }
        let result = match (&copied.base, Format::of(to)) {
            (Base::Conversation(_), _) => return true,
            (Base::File(old), _) => match Existing::at(state, to) {
                Ok(Existing::File { digest, .. }) if digest == *old => state.remove(to.as_ref()),
                _ => Ok(()),
            },
            (Base::Settings(bases), Some(format)) => {
                bases.values().try_for_each(|base| withdraw_settings(state, to, format, base))
            }
            (Base::Settings(_), None) => Ok(()),
        };
        if let Err(error) = &result {
            let outcome = format_args!("gone from the host, but not from the jail ({error})");
            notices.add(outcome, format_args!("~/{to}"));
        }
        result.is_err()
    });
}
