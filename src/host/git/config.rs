//! Git's configuration format.

use std::{
    fmt::Write,
    iter::Peekable,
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
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut rest = Some(text.chars().peekable()).filter(|_| !text.contains('\0'))?;
    let (mut section, mut settings, mut room) = (String::new(), Vec::new(), MAX_KEY_BYTES);
    while let Some(&next) = rest.peek() {
        match next {
            ' ' | '\t' | '\n' | '\r' => drop(rest.next()),
            '#' | ';' => drop(rest.find(|&c| c == '\n')),
            '[' => section = header(rest.by_ref().skip(1))?,
            _ if next.is_ascii_alphabetic() => {
                let name: String =
                    std::iter::from_fn(|| rest.next_if(|&c| c.is_ascii_alphanumeric() || c == '-'))
                        .collect();
                let value = match rest.find(|&c| c != ' ' && c != '\t') {
                    None | Some('\n') => "true".into(),
                    Some('=') => value(&mut rest)?,
                    Some(_) => return None,
                };
                room = room.checked_sub(section.len())?;
                settings.push(Setting { key: format!("{section}.{}", name.to_lowercase()), value });
            }
            _ => return None,
        }
    }
    Some(settings)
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

fn value(rest: &mut Peekable<impl Iterator<Item = char>>) -> Option<String> {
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
    let quoted = |text: &str| {
        format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
    };
    let (mut text, mut open) = (String::new(), "");
    for Setting { key, value } in settings {
        let Some((section, name)) = key.rsplit_once('.') else { continue };
        match section.split_once('.') {
            _ if std::mem::replace(&mut open, section) == section => Ok(()),
            Some((section, sub)) => writeln!(text, "[{section} {}]", quoted(sub)),
            None => writeln!(text, "[{section}]"),
        }
        .and_then(|()| writeln!(text, "\t{name} = {}", quoted(value)))
        .ok();
    }
    text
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
