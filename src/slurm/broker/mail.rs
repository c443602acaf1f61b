//! The jail chooses a job's name, which is in the subject of Slurm's mail. Mail to a stranger could
//! therefore carry data out.

use super::scope::JobFilter;
use crate::{
    slurm::protocol::SlurmRequest,
    text::{escaped, say},
};

/// Takes out each address that is not known to be the user's, and says so.
pub fn drop_strangers(scope: &JobFilter, request: &mut SlurmRequest) {
    let Some(list) = request.take("mail-user") else { return };
    let (own, others): (Vec<_>, Vec<_>) = list.split(',').partition(|address| {
        *address == scope.user.name
            || scope.context.policy.slurm.mail.iter().any(|own| own.eq_ignore_ascii_case(address))
    });
    if !others.is_empty() {
        say(format_args!(
            "no mail goes to {}, which is not known to be the user's; they can add it to `slurm.mail`",
            escaped(&others.join(","))
        ));
    }
    if own.is_empty() {
        // Otherwise Slurm would write to the user's name, which nobody asked for.
        request.take("mail-type");
    } else {
        request.options.push(("mail-user".into(), Some(own.join(","))));
    }
}
