//! The three-way merge of settings, by key.

use serde_json::{Map, Value};

/// Applies to `inside` what changed between `base` and `host`. Where both changed one key, `inside`
/// wins, and the key is listed.
pub fn merge(base: Option<&Value>, host: &Value, inside: &Value) -> (Value, Vec<String>) {
    let mut conflicts = Vec::new();
    let merged = merge_key(base, Some(host), Some(inside), "", &mut conflicts);
    (merged.unwrap_or_else(|| inside.clone()), conflicts)
}

fn merge_key(
    base: Option<&Value>,
    host: Option<&Value>,
    inside: Option<&Value>,
    path: &str,
    conflicts: &mut Vec<String>,
) -> Option<Value> {
    match (base, host, inside) {
        _ if host == base || host == inside => inside.cloned(),
        _ if inside == base => host.cloned(),
        (_, Some(Value::Object(host)), Some(Value::Object(inside))) => {
            let keys = inside.keys().chain(host.keys().filter(|key| !inside.contains_key(*key)));
            let table = keys.filter_map(|key| {
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                let base = base.and_then(|base| base.get(key));
                let value = merge_key(base, host.get(key), inside.get(key), &path, conflicts)?;
                Some((key.clone(), value))
            });
            Some(table.collect::<Map<_, _>>().into())
        }
        // Both have only appended, as to a list of permissions. Order may matter in any other case.
        (Some(Value::Array(base)), Some(Value::Array(host)), Some(Value::Array(inside)))
            if host.starts_with(base) && inside.starts_with(base) =>
        {
            let added = host[base.len()..].iter().filter(|item| !inside.contains(item));
            Some(inside.iter().chain(added).cloned().collect())
        }
        _ => {
            conflicts.push(if path.is_empty() { "all of it" } else { path }.into());
            inside.cloned()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn changes_to_different_keys_add_up_and_those_to_one_key_conflict() {
        let base = json!({"a": 1, "b": 1, "gone": 1, "t": {"both": 1}, "l": [1], "m": [1, 2]});
        let host = json!({"a": 2, "b": 1, "t": {"both": 2, "h": 1}, "l": [1, 2, 3], "m": [2, 1]});
        let inside = json!({"a": 1, "gone": 1, "t": {"both": 3, "i": 1}, "l": [1, 3], "m": [1]});
        let (merged, conflicts) = merge(Some(&base), &host, &inside);
        assert_eq!(
            merged,
            json!({"a": 2, "t": {"both": 3, "i": 1, "h": 1}, "l": [1, 3, 2], "m": [1]})
        );
        assert_eq!(conflicts, ["t.both", "m"]);
    }
}
