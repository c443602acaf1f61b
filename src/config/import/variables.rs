//! Converts rules on variables. No import lets a real key into a jail.

use serde_json::Value;

use super::conversion::{Conversion, Item, NotCarried};
use crate::{
    config::profiles::BUILT_IN,
    policy::{environment::Verdict, secrets::is_secret_name, wildcard::glob_matches},
};

const TO_LEND_A_KEY: &str = "`--secret NAME=HOST` lends a key's use, and env.pass hands it over";

fn pattern<'a>(item: &'a Item) -> Result<&'a str, NotCarried> {
    let text = item.value.as_str().or(item.value["name"].as_str()).ok_or("it is not a name")?;
    // Blocking ignores letter case anyway.
    let text = text.trim().trim_end_matches("/i");
    match text.is_empty() || text.contains(['?', '[', ' ', '$', '=']) {
        true => Err("a name's pattern can hold only `*`".into()),
        false => Ok(text),
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    glob_matches(pattern.to_uppercase().as_bytes(), name.to_uppercase().as_bytes())
}

/// The variables whose keys the built-in profiles broker.
fn brokered_names() -> impl Iterator<Item = String> {
    let documents = BUILT_IN.iter().flat_map(|profile| profile.parse());
    documents.flat_map(|document| document.layer.secrets.into_keys())
}

impl Conversion<'_> {
    pub(super) fn block_variable(&mut self, item: &Item) -> Result<(), NotCarried> {
        self.push("env.block", pattern(item)?.into());
        Ok(())
    }

    fn blocks_over(&self, name: &str) -> Vec<String> {
        let blocks = self.list("env.block").iter().filter_map(Value::as_str);
        blocks.filter(|block| matches(block, name)).map(String::from).collect()
    }

    pub(super) fn pass_variable(&mut self, item: &Item) -> Result<(), NotCarried> {
        let (pattern, target) = (pattern(item)?, self.target);
        if !item.is_exception && !self.blocks_over(pattern).is_empty() {
            return Err("the same file blocks it".into());
        }
        if let Some(name) = brokered_names().find(|name| matches(pattern, name)) {
            if item.is_exception {
                self.keep_brokered(&name);
            }
            return Err(
                format!("an agent can use ${name} anyway, and the real key stays outside").into()
            );
        }
        let judge = target.policy.env.judge();
        let set = target
            .host
            .variables
            .iter()
            .map(|(name, value)| (name.as_encoded_bytes(), value.as_encoded_bytes()));
        let set = set.filter(|(name, _)| glob_matches(pattern.as_bytes(), name));
        for (name, value) in set.chain([(pattern.as_bytes(), &b"unknown"[..])]) {
            let shown = String::from_utf8_lossy(name);
            match judge.decide(name, value) {
                Verdict::SecretName | Verdict::SecretValue => {
                    return Err(format!("${shown} looks secret; {TO_LEND_A_KEY}").into());
                }
                Verdict::ByRule(rule) if rule.blocks => {
                    return Err(format!("${shown} is blocked by {}", rule.source).into());
                }
                _ => {}
            }
        }
        self.push("env.pass", pattern.into());
        self.widens(item, "it enters even if it comes to hold a secret");
        Ok(())
    }

    /// A block would stop the brokering of a key that the file allows. One that covers only names
    /// which look secret does nothing else, and is taken out.
    fn keep_brokered(&mut self, name: &str) {
        for block in self.blocks_over(name) {
            if !is_secret_name(block.replace('*', "X").as_bytes()) {
                self.left.push(format!("agents get no ${name}, as the block of {block} covers it"));
                continue;
            }
            let others = self.list("env.block").iter().filter(|other| **other != block);
            self.set("env.block", others.cloned().collect());
            self.left.push(format!("the block of {block}: such names never enter anyway, and it would leave agents without their keys"));
        }
    }

    pub(super) fn set_variable(&mut self, item: &Item) -> Result<(), NotCarried> {
        let assignment = item.text.split_once('=').filter(|(name, _)| !name.contains(['/', '.']));
        let (name, value) = assignment.ok_or("it is not NAME=VALUE")?;
        if name == "PATH" {
            return Err("a jail takes PATH from your shell; set it there".into());
        }
        let verdict = self.target.policy.env.judge().decide(name.as_bytes(), value.as_bytes());
        if matches!(verdict, Verdict::SecretName | Verdict::SecretValue) {
            return Err(format!("it looks secret; {TO_LEND_A_KEY}").into());
        }
        self.set(&format!("env.set.{name}"), value.into());
        Ok(())
    }
}
