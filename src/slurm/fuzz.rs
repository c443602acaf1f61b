//! What must hold for any words, script or request that a jail gives to a Slurm command.

use std::{collections::BTreeMap, ffi::OsString, os::unix::ffi::OsStringExt, sync::LazyLock};

use super::{
    broker::{
        call::{BrokerState, authorise},
        config::BrokerConfig,
        scope,
    },
    client::getopt,
    options::{OptionList, OptionTable},
    protocol::SlurmRequest,
    stream_files,
};
use crate::host::accounts::Accounts;

static TABLES: LazyLock<BTreeMap<&str, OptionTable>> = LazyLock::new(|| {
    let tables = crate::plan::SLURM_COMMANDS.into_iter();
    tables.filter_map(|name| Some((name, OptionTable::of(name, &BTreeMap::new())?))).collect()
});

/// Each word that would go to Slurm must parse back to that one option, and to an allowed one.
fn check(table: &OptionTable, options: OptionList) {
    for (name, value) in options {
        if let Ok(word) = table.argument(&name, value.as_deref()) {
            assert!(word.starts_with('-') && !word.contains(['\0', '\n']), "{word:?}");
            assert_eq!(
                getopt::parse(table, &[word.into()], false),
                Ok((vec![(name, value)], Vec::new()))
            );
        }
    }
}

/// The command's name and its arguments, one on each line.
pub fn words(bytes: &[u8]) {
    let words = Vec::from_iter(
        bytes.split(|&byte| byte == b'\n').map(|word| OsString::from_vec(word.into())),
    );
    let Some(table) = words[0].to_str().and_then(|name| TABLES.get(name)) else { return };
    for permutes in [false, true] {
        check(table, getopt::parse(table, &words[1..], permutes).unwrap_or_default().0);
    }
}

pub fn directives(bytes: &[u8]) {
    let (table, script) = (&TABLES["sbatch"], String::from_utf8_lossy(bytes));
    check(table, getopt::directives(table, &script, false).unwrap_or_default());
    stream_files::expand(&script, |name| Some(name.into()));
}

/// With no Slurm and no state directory, the broker refuses whatever needs a listing or a submission.
static BROKER: LazyLock<BrokerState> = LazyLock::new(|| {
    let mut config = BrokerConfig::default();
    config.context.clients = "/nonexistent".into();
    BrokerState { config, user: Accounts::read().caller }
});

pub fn request(bytes: &[u8]) {
    let Ok(request) = serde_json::from_slice::<SlurmRequest>(bytes) else { return };
    for command in authorise(&BROKER, request).unwrap_or_default() {
        for word in &command.arguments {
            assert!(!word.contains(['\0', '\n']), "{word:?}");
        }
        // The names of jobs in Slurm's answer are a jail's too.
        command.rewrite.map(|rewrite| rewrite(bytes));
    }
    request_parts(bytes);
}

fn request_parts(bytes: &[u8]) {
    let Ok(request) = serde_json::from_slice::<SlurmRequest>(bytes) else { return };
    let Some(table) = TABLES.get(request.command.as_str()) else { return };
    check(table, request.options);
    for (name, value) in &request.variables {
        let is_allowed = table.check_variable(name, value).is_ok();
        assert!(
            !is_allowed
                || !(name.contains(['=', '\0']) || name.starts_with("LD_") || value.contains('\0'))
        );
    }
    for id in request.operands.iter().flat_map(|list| scope::items(list)) {
        if let Some(job) = scope::job_of(id) {
            assert!(
                id.trim_start_matches('0').starts_with(job.to_string().trim_start_matches('0'))
            );
            assert!(!id.contains(',') || id.contains("_["), "{id}");
        }
    }
}
