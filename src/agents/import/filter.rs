//! Takes secrets, other projects, and the keys that a seed does not want out of settings.

use std::path::Path;

use serde_json::{Map, Value};

use super::scrub::{Strictness, is_reference, scrub};
use crate::policy::{
    secrets::{REDACTED, is_secret_name, is_secret_value},
    seed::{KeyPattern, Seed},
};

/// Returns the keys that held a secret.
pub fn filter(
    settings: &mut Value,
    seed: &Seed,
    in_project: &dyn Fn(&Path) -> bool,
) -> Vec<String> {
    let mut filter = Filter { seed, in_project, keys: Vec::new(), secrets: Vec::new() };
    filter.keeps(settings, false);
    if let Value::Object(table) = settings {
        lay_over(table, &seed.set);
    }
    filter.secrets.dedup();
    filter.secrets
}

struct Filter<'a> {
    seed: &'a Seed,
    in_project: &'a dyn Fn(&Path) -> bool,
    /// The way to the value at hand. A list adds nothing to it.
    keys: Vec<String>,
    secrets: Vec<String>,
}

impl Filter<'_> {
    /// Cleans a value, and tells whether it stays. `is_secret`: a key above it has a secret's name.
    ///
    /// A value that is all secret goes with its key. A blank left there would take the place of
    /// the login or the variable that the jail does have.
    fn keeps(&mut self, value: &mut Value, is_secret: bool) -> bool {
        match value {
            Value::Object(table) => {
                let by_project = self.any(&self.seed.by_project, KeyPattern::matches);
                table.retain(|key, value| {
                    (!by_project || (self.in_project)(key.as_ref()))
                        && self.keeps_entry(key, value, is_secret)
                });
                true
            }
            Value::Array(items) => {
                self.clean_list(items, is_secret);
                true
            }
            Value::String(text) if text.is_empty() || is_reference(text.as_bytes()) => true,
            // A switch, such as `SKIP_AUTH = "1"`.
            Value::String(text) if matches!(text.as_str(), "0" | "1" | "true" | "false") => true,
            Value::String(_) if is_secret => self.found_secret(),
            Value::String(text) => self.keeps_text(text),
            // A number can be a password, but under a name with "token" it is a count.
            Value::Number(_) if is_secret => {
                let name = self.keys.last().map(|key| key.to_lowercase()).unwrap_or_default();
                !is_secret_name(name.as_bytes()) || name.contains("token") || self.found_secret()
            }
            _ => true,
        }
    }

    fn keeps_entry(&mut self, key: &str, value: &mut Value, is_secret: bool) -> bool {
        if scrub(key.as_bytes(), Strictness::Prose).is_some() {
            return self.found_secret();
        }
        self.keys.push(key.into());
        let Seed { keep, drop, harmless, .. } = self.seed;
        let is_wanted = (keep.is_empty() || self.any(keep, KeyPattern::overlaps))
            && !self.any(drop, KeyPattern::matches);
        // Paths and the patterns of permission rules are keys too, and name no secret.
        let is_name = !key.contains(['/', '*']);
        let is_secret = (is_secret || (is_name && is_secret_name(key.as_bytes())))
            && !self.any(harmless, KeyPattern::matches_end);
        let keeps = is_wanted && self.keeps(value, is_secret);
        self.keys.pop();
        keeps
    }

    /// A list may be a command's arguments, where what follows an option must keep its place.
    fn clean_list(&mut self, items: &mut Vec<Value>, is_secret: bool) {
        let mut option = None::<String>;
        items.retain_mut(|item| {
            if self.is_foreign(item) {
                return false;
            }
            let before = option.take();
            option = item.as_str().filter(|text| text.starts_with('-')).map(String::from);
            let is_value = before.as_ref().is_some_and(|before| {
                let takes_value = !before.contains('=') && !before.starts_with("--no-");
                option.is_none() && takes_value && is_secret_name(before.as_bytes())
            });
            // A table such as `{ name = "API_KEY", value = "…" }` is a variable or a header.
            if let Some(name) = item["name"].as_str().map(String::from)
                && let Some(value) = item.get_mut("value")
                && !self.keeps_entry(&name, value, is_secret)
            {
                return false;
            }
            let keeps = self.keeps(item, is_secret || is_value);
            if !keeps && !is_secret {
                *item = REDACTED.into();
            }
            keeps || !is_secret
        });
    }

    /// Whether an item of a list says, by a key in `by_project`, that it is another project's.
    fn is_foreign(&self, item: &Value) -> bool {
        item.as_object().into_iter().flatten().any(|(key, value)| {
            let keys = [&self.keys[..], std::slice::from_ref(key)].concat();
            self.seed.by_project.iter().any(|pattern| pattern.matches(&keys))
                && value.as_str().is_some_and(|path| !(self.in_project)(path.as_ref()))
        })
    }

    fn keeps_text(&mut self, text: &mut String) -> bool {
        let Some(clean) = scrub(text.as_bytes(), Strictness::Setting) else {
            return !is_secret_value(text.as_bytes()) || self.found_secret();
        };
        *text = String::from_utf8_lossy(&clean).into_owned();
        self.found_secret();
        text != REDACTED
    }

    /// Notes a secret. Returns false, as the verdict on keeping it.
    fn found_secret(&mut self) -> bool {
        self.secrets.push(self.keys.join("."));
        false
    }

    fn any(&self, patterns: &[KeyPattern], test: fn(&KeyPattern, &[String]) -> bool) -> bool {
        patterns.iter().any(|pattern| test(pattern, &self.keys))
    }
}

fn lay_over(table: &mut Map<String, Value>, over: &Map<String, Value>) {
    for (key, value) in over {
        match (table.entry(key).or_insert(Value::Null), value) {
            (Value::Object(table), Value::Object(over)) => lay_over(table, over),
            (place, _) => *place = value.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn filtered(rules: &str, mut settings: Value) -> (Value, Vec<String>) {
        let seed = toml::from_str(&format!("from = '~/a'\nto = '~/a'\n{rules}")).unwrap();
        let secrets = filter(&mut settings, &seed, &|path| path.starts_with("/ours"));
        (serde_json::from_str(&settings.to_string().replace(REDACTED, "#")).unwrap(), secrets)
    }

    #[test]
    fn secrets_go_by_name_and_by_value() {
        let (clean, secrets) = filtered(
            "",
            json!({
                "env": {"MY_TOKEN": "a", "PASSWORD": 1234, "X": "ghp_0123456789", "DEBUG": "1"},
                "credentials": {"lab": "b", "list": ["c"]},
                "args": ["--api-key", "d", "-e", "DB_PASS=e", "--x", "sk-ant-0123456789", "last"],
                "url": "https://me:f@host/?access_token=g&page=2",
                "headers": [{"name": "X-Api-Key", "value": "h"}, {"name": "Accept", "value": "*"}],
                "seen": {"ghp_0123456789": true},
            }),
        );
        let expected = json!({
            "env": {"DEBUG": "1"},
            "credentials": {"list": []},
            "args": ["--api-key", "#", "-e", "DB_PASS=#", "--x", "#", "last"],
            "url": "https://me:#@host/?access_token=#&page=2",
            "headers": [{"name": "Accept", "value": "*"}],
            "seen": {},
        });
        assert_eq!(clean, expected);
        assert_eq!(secrets[..3], ["env.MY_TOKEN", "env.PASSWORD", "env.X"]);
    }

    #[test]
    fn what_only_looks_secret_stays() {
        let settings = json!({
            "env": {"A_TOKEN": "${A_TOKEN}", "B_KEY": "{env:B}", "Authorization": "Bearer $T"},
            "env_key": "LAB_API_KEY",
            "reserveTokens": 16384,
            "useOAuth": true,
            "permission": {"cat *secret*": "deny", "~/keys/**": "deny"},
            "servers": {"auth-tools": {"command": "run", "args": ["--no-auth", "x", "--key", "/etc/id"]}},
        });
        assert_eq!(filtered("harmless = ['servers.*']", settings.clone()), (settings, vec![]));
    }

    #[test]
    fn a_seed_chooses_keys_and_projects() {
        let rules = "keep = ['a', 'projects.*.servers']\ndrop = ['a.b']\n\
                     by_project = ['projects']\nset = { a.d = 4, e = 5 }";
        let project = json!({"servers": {"s": 1}, "history": ["prompt"]});
        let settings = json!({"a": {"b": 1, "c": 2}, "z": 3, "projects": {"/ours": project, "/other": project}});
        assert_eq!(
            filtered(rules, settings).0,
            json!({"a": {"c": 2, "d": 4}, "e": 5, "projects": {"/ours": {"servers": {"s": 1}}}})
        );
        let plugins = json!([{"for": "/ours"}, {"for": "/other"}, {"name": "for all"}]);
        assert_eq!(
            filtered("by_project = ['for']", plugins).0,
            json!([{"for": "/ours"}, {"name": "for all"}])
        );
        assert_eq!(
            filtered("by_project = ['']", json!({"/ours": 1, "/x": 1})).0,
            json!({"/ours": 1})
        );
    }
}
