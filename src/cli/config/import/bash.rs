//! Reads settings that are a bash script. It is a program, so it runs in a jail.

use std::{collections::BTreeSet, io};

use serde_json::{Map, Value, json};

use crate::{cli::script_jail::ScriptJail, config::import::Tool, host::Host};

/// Runs the NUL-separated scripts on stdin. Prints pairs: each variable that they set with one of
/// its items; `text` with a script less its comments; `ran` with a command and where it stands; and
/// `said` with what they wrote to stderr.
const EVALUATE: &str = r#"
    _PROJECT_DIR=$1
    # A setting that the shell exports too would not count as set by the scripts.
    unset "${@:2}"
    set --
    mapfile -d '' _files
    for _text in "${_files[@]}"; do
        bash -n <<<"$_text" || exit
        printf 'text\0%s\0' "$(eval "_script() { :"$'\n'"$_text"$'\n}' && declare -f _script)"
    done
    _before=" $(compgen -v | tr '\n' ' ') "
    _errors=$(mktemp)
    exec {_out}>&1
    set -o functrace
    trap 'printf "ran\0%s\0" "$_index:$LINENO $BASH_COMMAND" >&$_out' DEBUG
    for _index in "${!_files[@]}"; do
        source <(printf %s "${_files[_index]}") >/dev/null 2>>"$_errors"
    done
    trap - DEBUG
    set +o errexit +o nounset
    for _name in $(compgen -v); do
        [[ $_name == [A-Z]* && $_name != BASH* && $_name != PIPESTATUS && $_before != *" $_name "* ]] || continue
        _items=$_name[@]
        for _item in "${!_items}"; do printf '%s\0%s\0' "$_name" "$_item"; done
    done
    printf 'said\0%s\0' "$(<"$_errors")"
"#;

pub struct Evaluated {
    pub settings: Value,
    /// Why the settings may not be all that the scripts hold.
    pub doubts: Vec<String>,
}

pub fn evaluate(host: &Host, scripts: &[String], project: &str) -> io::Result<Evaluated> {
    // Its tests and patterns must see the host's paths. It can write none, and has no network.
    let options = &["--network", "none", "--timeout", "60s", "--read", "/", "--read", "~"];
    let input = &scripts.join("\0").replace("\r\n", "\n");
    let arguments = &[vec![project], Vec::from_iter(Tool::AgentSandbox.keys())].concat();
    let output = ScriptJail { options, script: EVALUATE, arguments, input }.run(host)?;

    let (mut settings, mut written, mut ran, mut said) =
        (Map::new(), Vec::new(), BTreeSet::new(), None);
    let mut words = output.split('\0');
    while let Some((name, item)) = words.next().zip(words.next()) {
        match name {
            "text" => written.extend(assigned(item)),
            "ran" => ran.extend([item]),
            "said" => said = Some(item),
            _ => {
                let items = settings.entry(name).or_insert(json!([])).as_array_mut();
                items.into_iter().for_each(|items| items.push(item.into()));
            }
        }
    }
    let said = said.ok_or_else(|| io::Error::other("it exits before its end"))?;
    let ran = Vec::from_iter(ran.into_iter().flat_map(assigned));
    let count = |names: &[&str], name| names.iter().filter(|other| **other == name).count();
    let skipped = BTreeSet::from_iter(
        written.iter().filter(|name| count(&written, **name) > count(&ran, **name)),
    );
    let skipped = skipped.into_iter().map(|name| {
        format!("{name} is set under a condition that is false here, and that part is NOT in force")
    });
    let errors = said.lines().take(20).map(|line| format!("bash said: {line}"));
    Ok(Evaluated { settings: settings.into(), doubts: skipped.chain(errors).collect() })
}

/// The name of each setting that some bash text assigns to.
fn assigned(text: &str) -> impl Iterator<Item = &str> {
    let names = text.split_whitespace().filter_map(|word| word.split_once('='));
    let names = names.map(|(name, _)| name.trim_end_matches('+'));
    names.filter(|name| Tool::AgentSandbox.keys().any(|key| key == *name))
}
