//! Adds to the user's file, and keeps its comments and its layout.

use std::{fs::File, io, path::Path};

use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use super::{document::Document, error::ConfigError};
use crate::{
    policy::source::Source,
    sys::{dir::Dir, read::read_text},
    text::escaped,
};

/// A table's name, a list's key, and an item.
pub type Addition<'a, Item = Value> = (&'a str, &'a str, Item);

/// A path as a configuration file holds it.
pub fn spelled(path: &Path) -> Result<String, String> {
    let text = path.to_str().map(|text| text.replace('$', "$$"));
    text.ok_or_else(|| format!("{} is not UTF-8, so no TOML file can name it", escaped(path)))
}

pub fn add(
    file: &Path,
    project: Option<&str>,
    additions: &[Addition<String>],
) -> Result<(), ConfigError> {
    let values = additions.iter().map(|(table, key, item)| (*table, *key, item.into()));
    add_values(file, project, &Vec::from_iter(values))
}

pub(super) fn add_values(
    file: &Path,
    project: Option<&str>,
    additions: &[Addition],
) -> Result<(), ConfigError> {
    let failed = |error| ConfigError::Unwritable(file.into(), error);
    let parent = |path: &Path| path.parent().map(Path::to_owned).unwrap_or_default();
    Dir::create(&parent(file)).map_err(failed)?;
    // Lock the directory, or one of two concurrent edits would be lost.
    let turn = File::open(parent(file)).map_err(failed)?;
    turn.lock().ok();
    let text = match read_text(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => "version = 1\n".into(),
        text => text.map_err(|error| ConfigError::Unreadable(file.into(), error))?,
    };
    let source = Source::user(&file.to_string_lossy());
    let edited = with_additions(&text, project, additions).ok_or_else(|| {
        ConfigError::at(&source, "it cannot be edited; run `agent-sandbox config validate`")
    })?;
    Document::parse(&edited, source)?;
    // Write through a link, so that a dotfile manager's link is kept.
    let real = file.canonicalize().unwrap_or(file.into());
    let mode =
        real.metadata().map_or(0o600, |found| std::os::unix::fs::MetadataExt::mode(&found) & 0o777);
    Dir::open(&parent(&real))
        .and_then(|dir| {
            dir.write(real.file_name().unwrap_or_default().as_ref(), edited.as_bytes(), mode)
        })
        .map_err(failed)
}

fn with_additions(text: &str, project: Option<&str>, additions: &[Addition]) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    // Comments after the last setting would otherwise move below a new table.
    let mut closing = document.trailing().as_str().map(String::from);
    for (table, key, item) in additions {
        let mut at: &mut dyn TableLike = document.as_table_mut();
        for name in project.into_iter().flat_map(|path| ["projects", path]).chain([*table]) {
            let mut fresh = Table::new();
            fresh.set_implicit(true);
            if name == *table && !at.contains_key(name) {
                fresh.decor_mut().set_prefix(closing.take().unwrap_or_default() + "\n");
            }
            at = at.entry(name).or_insert(Item::Table(fresh)).as_table_like_mut()?;
        }
        let value = at.entry(key).or_insert(toml_edit::value(Array::new())).as_value_mut()?;
        if !value.is_array() {
            let (mut only, decor) = (value.clone(), value.decor().clone());
            only.decor_mut().clear();
            *value = Array::from_iter([only]).into();
            *value.decor_mut() = decor;
        }
        let list = value.as_array_mut()?;
        if !list.iter().any(|present| is_same(present, item)) {
            push_in_style(list, item.clone());
        }
    }
    document.set_trailing(closing.unwrap_or_default());
    let edited = document.to_string();
    Some(if text.contains("\r\n") {
        edited.replace("\r\n", "\n").replace('\n', "\r\n")
    } else {
        edited
    })
}

/// Compares two texts, or two rules in their long form. A path that is shown elsewhere is another rule.
fn is_same(left: &Value, right: &Value) -> bool {
    fn subject(value: &Value) -> Option<&str> {
        let rule = value.as_inline_table().filter(|rule| !rule.contains_key("at"));
        value.as_str().or_else(|| rule?.get("path")?.as_str())
    }
    subject(left) == subject(right)
}

/// In a list of several lines the item gets its own, after the last one's comment.
fn push_in_style(list: &mut Array, item: Value) {
    let trailing = list.trailing().as_str().unwrap_or_default().to_owned();
    match trailing.rsplit_once('\n') {
        Some((comment, indent)) => {
            list.push_formatted(item.decorated(format!("{comment}\n{indent}  "), ""));
            list.set_trailing(format!("\n{indent}"));
        }
        None => list.push(item),
    }
}
