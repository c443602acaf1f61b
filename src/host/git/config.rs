//! Git's configuration format.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use crate::{policy::wildcard::matches_any, sys::read::read_real};

/// Each key repeats its section, so a small file could otherwise take any amount of memory.
const MAX_KEY_BYTES: usize = 16 << 20;

/// One setting. The section and the name in its key are in lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub key: String,
    pub value: String,
}

impl Setting {
    pub fn new(key: &str, value: &str) -> Self {
        Self { key: key.into(), value: value.into() }
    }

    pub fn is_among(&self, patterns: &[&str]) -> bool {
        matches_any(patterns, &self.key)
    }

    pub fn path(&self, home: &Path) -> PathBuf {
        in_home(&self.value, home)
    }

    pub fn is_on(&self) -> bool {
        !["false", "no", "off", "0", ""].contains(&self.value.to_lowercase().as_str())
    }
}

pub fn in_home(path: &str, home: &Path) -> PathBuf {
    path.strip_prefix("~/").map_or_else(|| path.into(), |rest| home.join(rest))
}

/// The settings in the file at a real path. `None` if git might read it in another way.
pub fn read(path: &Path) -> Option<Vec<Setting>> {
    parse(&String::from_utf8_lossy(&read_real(path, 1 << 20).ok()?))
}

pub fn parse(text: &str) -> Option<Vec<Setting>> {
    let settings = items(text)?.into_iter().filter_map(|(_, item)| match item {
        Item::Setting(setting) => Some(setting),
        Item::Header(_) => None,
    });
    Some(settings.collect())
}

/// A part of a file that is neither white space nor a comment.
pub enum Item {
    /// Holds the section, as keys spell it.
    Header(String),
    Setting(Setting),
}

/// Each item with its place in `text`. That of a setting runs to the end of its line.
pub fn items(text: &str) -> Option<Vec<(Range<usize>, Item)>> {
    let mut rest = Characters(text.trim_start_matches('\u{feff}'));
    if text.contains('\0') {
        return None;
    }
    let (mut section, mut items, mut room) = (String::new(), Vec::new(), MAX_KEY_BYTES);
    loop {
        let start = text.len() - rest.0.len();
        let item = match rest.clone().next() {
            None => return Some(items),
            Some(' ' | '\t' | '\n' | '\r') => {
                rest.next();
                continue;
            }
            Some('#' | ';') => {
                rest.find(|&c| c == '\n');
                continue;
            }
            Some('[') => {
                section = header(rest.by_ref().skip(1))?;
                Item::Header(section.clone())
            }
            Some(first) if first.is_ascii_alphabetic() => {
                room = room.checked_sub(section.len())?;
                Item::Setting(setting(&section, &mut rest)?)
            }
            Some(_) => return None,
        };
        items.push((start..text.len() - rest.0.len(), item));
    }
}

/// The text that is still to be read. As in git, CR LF counts as LF.
#[derive(Clone)]
struct Characters<'a>(&'a str);

impl Iterator for Characters<'_> {
    type Item = char;

    fn next(&mut self) -> Option<char> {
        let mut characters = self.0[usize::from(self.0.starts_with("\r\n"))..].chars();
        let next = characters.next();
        self.0 = characters.as_str();
        next
    }
}

fn setting(section: &str, rest: &mut Characters) -> Option<Setting> {
    let length = rest.0.find(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let name;
    (name, rest.0) = rest.0.split_at(length.unwrap_or(rest.0.len()));
    let value = match rest.find(|&c| c != ' ' && c != '\t') {
        None | Some('\n') => "true".into(),
        Some('=') => value(rest)?,
        Some(_) => return None,
    };
    Some(Setting { key: format!("{section}.{}", name.to_lowercase()), value })
}

fn header(mut rest: impl Iterator<Item = char>) -> Option<String> {
    let mut section = String::new();
    loop {
        match rest.next()? {
            ']' => return Some(section),
            ' ' | '\t' => break,
            c if c.is_ascii_alphanumeric() || "-.".contains(c) => {
                section.push(c.to_ascii_lowercase())
            }
            _ => return None,
        }
    }
    rest.find(|&c| c != ' ' && c != '\t').filter(|&c| c == '"')?;
    section.push('.');
    loop {
        match rest.next().filter(|&c| c != '\n')? {
            '"' => return (rest.next()? == ']').then_some(section),
            '\\' => section.push(rest.next().filter(|&c| c != '\n')?),
            c => section.push(c),
        }
    }
}

fn value(rest: &mut Characters) -> Option<String> {
    let (mut value, mut is_quoted, mut kept) = (String::new(), false, 0);
    while let Some(next) = rest.next().filter(|&c| c != '\n') {
        match next {
            ' ' | '\t' | '\r' if !is_quoted => {
                value.extend((!value.is_empty()).then_some(next));
                continue;
            }
            '#' | ';' if !is_quoted => {
                rest.find(|&c| c == '\n');
                break;
            }
            '"' => is_quoted = !is_quoted,
            '\\' => match rest.next()? {
                '\n' => {}
                'n' => value.push('\n'),
                't' => value.push('\t'),
                'b' => value.push('\x08'),
                c @ ('\\' | '"') => value.push(c),
                _ => return None,
            },
            c => value.push(c),
        }
        kept = value.len();
    }
    value.truncate(kept);
    Some(value).filter(|_| !is_quoted)
}

pub fn write<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> String {
    let (mut text, mut open) = (String::new(), "");
    for Setting { key, value } in settings {
        let Some((section, name)) = key.rsplit_once('.') else { continue };
        if section != open {
            text += &match section.split_once('.') {
                Some((section, sub)) => format!("[{section} {}]\n", in_quotes(sub)),
                None => format!("[{section}]\n"),
            };
            open = section;
        }
        text += &line(name, value);
    }
    text
}

/// One setting's line. Like git, it quotes only where it must, as some tools read no quotes.
pub fn line(name: &str, value: &str) -> String {
    let is_special = |c: char| c.is_control() || "\"\\#;".contains(c);
    if value.is_empty() || value.trim() != value || value.contains(is_special) {
        format!("\t{name} = {}\n", in_quotes(value))
    } else {
        format!("\t{name} = {value}\n")
    }
}

fn in_quotes(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        process::{Command, Stdio},
    };

    use proptest::prelude::*;

    use super::*;

    /// The keys that git itself finds, unless it refuses the text.
    fn keys_by_git(text: &str) -> Option<Vec<String>> {
        let mut git = Command::new("git");
        git.args(["config", "--file", "-", "--list", "--name-only", "--null"]).current_dir("/");
        let mut git =
            git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        git.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        let output = git.wait_with_output().unwrap();
        output.status.success().then(|| {
            String::from_utf8_lossy(&output.stdout).split_terminator('\0').map(Into::into).collect()
        })
    }

    proptest! {
        #[test]
        fn no_key_is_missed_that_git_finds(text in r#"\[a\](\[B\]|\[c "D"\]|\nKey=|\nkey|x|[ #";\\\n\r]){0,10}"#) {
            if let (Some(ours), Some(theirs)) = (parse(&text), keys_by_git(&text)) {
                prop_assert_eq!(Vec::from_iter(ours.into_iter().map(|setting| setting.key)), theirs);
            }
        }

        #[test]
        fn what_is_written_reads_back(sub in r#"[a-zA-Z."\\ ]{1,8}"#, value in r#"[a-z"\\#; \n\té]{0,12}"#) {
            let settings = vec![Setting::new(&format!("url.{sub}.insteadof"), &value)];
            prop_assert_eq!(parse(&write(&settings)), Some(settings));
        }
    }
}
