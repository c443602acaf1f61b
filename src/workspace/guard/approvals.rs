//! An agent's "always allow" belongs to the jail in which it was given. It is carried from the
//! project's file, where the agent outside would obey it too, to the agent's private settings.

use std::{collections::HashSet, path::Path};

use serde_json::{Value, json};

use super::{inputs::GuardInputs, quarantine::Quarantine};
use crate::{
    policy::{Policy, json_pointer::set_at},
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
    let carried = policy.agents.iter().find_map(|agent| {
        let approvals = agent.approvals.as_ref().filter(|approvals| inputs.workspace.source.join(&approvals.from) == path)?;
        let mut file: Value = serde_json::from_slice(&read_real(path, 1 << 20).ok()?).ok()?;
        let given = file.pointer_mut(&approvals.list)?.as_array_mut().map(std::mem::take).filter(|_| is_empty_tree(&file))?;
        let private = state.dir(&inputs.storage.agent(&agent.name)).ok()?.creating_for(inputs.works_for);
        let target = Path::new(approvals.to.relative());
        let mut settings = match private.read(target, 1 << 20) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => json!({}),
            read => serde_json::from_slice(&read.ok()?).ok()?,
        };
        let mut list = settings.pointer(&approvals.list).and_then(Value::as_array).cloned().unwrap_or_default();
        let mut seen = HashSet::<String>::from_iter(list.iter().map(Value::to_string));
        list.extend(given.into_iter().filter(|approval| seen.insert(approval.to_string())));
        set_at(&mut settings, &approvals.list, Some(list.into()));
        private.write(target, &serde_json::to_vec_pretty(&settings).ok()?, 0o600).ok()?;
        let moved = quarantine.take(path).ok()?;
        say(format_args!(
            "what you always allowed {} now holds in this project's jails only; for outside too: mv {} {}",
            agent.name, quoted(&moved), quoted(path)
        ));
        Some(())
    });
    carried.is_some()
}

fn is_empty_tree(value: &Value) -> bool {
    match value {
        Value::Object(table) => table.values().all(is_empty_tree),
        Value::Array(list) => list.is_empty(),
        _ => false,
    }
}
