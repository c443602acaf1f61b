//! An agent's "always allow" belongs to the jail in which it was given. It is carried from the
//! project's file, where the agent outside would obey it too, to the agent's private settings.

use std::{collections::HashSet, path::Path};

use serde_json::{Value, json};

use super::{inputs::GuardInputs, quarantine::Quarantine};
use crate::{
    policy::{Policy, agent::Approvals, json_pointer::set_at},
    sys::{dir::Dir, read::read_real},
    text::{quoted, say},
};

/// Returns whether the file at `path` held nothing but approvals, and is dealt with.
pub fn carry_over(
    policy: &Policy,
    inputs: &GuardInputs,
    state: &Dir,
    quarantine: &Quarantine,
    path: &Path,
) -> bool {
    policy.agents.iter().any(|agent| {
        let Some(approvals) = &agent.approvals else { return false };
        if inputs.workspace.at.join(&approvals.from) != path {
            return false;
        }
        let private = state.dir(&inputs.storage.agent(&agent.name));
        let Ok(private) = private.map(|dir| dir.creating_for(inputs.works_for)) else { return false };
        let saved = read_approvals(path, approvals).and_then(|given| save(&private, approvals, given));
        let Some(moved) = saved.and_then(|()| quarantine.take(path).ok()) else { return false };
        say(format_args!(
            "what you always allowed {} now holds in this project's jails only; for outside too: mv {} {}",
            agent.name,
            quoted(&moved),
            quoted(path)
        ));
        true
    })
}

/// `None` if the file cannot be read, or holds anything besides the approvals.
fn read_approvals(path: &Path, approvals: &Approvals) -> Option<Vec<Value>> {
    let mut file: Value = serde_json::from_slice(&read_real(path, 1 << 20).ok()?).ok()?;
    let given = std::mem::take(file.pointer_mut(&approvals.list)?.as_array_mut()?);
    is_empty_tree(&file).then_some(given)
}

/// Adds the new ones of `given` to the agent's private settings.
fn save(private: &Dir, approvals: &Approvals, given: Vec<Value>) -> Option<()> {
    let target = Path::new(approvals.to.relative());
    let mut settings = match private.read(target, 1 << 20) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => json!({}),
        read => serde_json::from_slice(&read.ok()?).ok()?,
    };
    let present = settings.pointer(&approvals.list).and_then(Value::as_array);
    let mut list = present.cloned().unwrap_or_default();
    let mut seen = HashSet::<String>::from_iter(list.iter().map(Value::to_string));
    list.extend(given.into_iter().filter(|approval| seen.insert(approval.to_string())));
    set_at(&mut settings, &approvals.list, Some(list.into()));
    private.write(target, &serde_json::to_vec_pretty(&settings).ok()?, 0o600).ok()
}

fn is_empty_tree(value: &Value) -> bool {
    match value {
        Value::Object(table) => table.values().all(is_empty_tree),
        Value::Array(list) => list.is_empty(),
        _ => false,
    }
}
