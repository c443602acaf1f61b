//! `sacctmgr`, which a jail may use to list the cluster and the user's own associations.

use super::{
    command::SlurmCommand,
    keyword_arguments::{one_of, refuse},
    scope::JobFilter,
};
use crate::slurm::{Result, options::check_text, protocol::SlurmRequest};

pub fn sacctmgr(scope: &JobFilter, request: &SlurmRequest) -> Result<SlurmCommand> {
    let words = &request.operands;
    let entity = match &words[..] {
        [verb, entity, ..] if one_of(verb, &["list", "show"]).is_some() => {
            one_of(entity, &["users", "associations", "qos", "clusters", "tres"])
        }
        _ => None,
    };
    let Some(entity) = entity else { return refuse(words) };
    let (is_personal, mut command) =
        (["users", "associations"].contains(&entity), scope.command(request)?);
    command.arguments.extend(["--readonly", "list", entity].map(String::from));
    for word in words[2..].iter().filter(|word| !word.eq_ignore_ascii_case("where")) {
        check_text("a word", word)?;
        let (key, value) = word.split_once('=').unwrap_or(("names", word));
        match one_of(key, &["format", "accounts", "clusters", "partitions", "names", "users"]) {
            _ if one_of(word, &["withassoc", "tree"]).is_some() => {
                command.arguments.push(word.to_lowercase())
            }
            Some("users" | "names") if is_personal => scope.check_users(value)?,
            Some(key) if key != "users" => command.arguments.push(format!("{key}={value}")),
            _ => return refuse(words),
        }
    }
    command.arguments.extend(is_personal.then(|| {
        format!("{}={}", if entity == "users" { "names" } else { "users" }, scope.user.name)
    }));
    Ok(command)
}
