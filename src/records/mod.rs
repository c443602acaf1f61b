//! The audit trail: one JSON Lines file for each run, private to the user.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    sync::Mutex,
    time::SystemTime,
};

use serde::Serialize;

use crate::{
    policy::secrets::{REDACTED, is_secret_name, is_secret_value, redact},
    sys::dir::Dir,
    text::{hex, say},
};

const VERSION: u32 = 1;

/// Past this size a record takes only the run's end.
const MAX_SIZE: usize = 8 << 20;

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    Start {
        id: &'a str,
        command: Vec<String>,
        project: String,
        profiles: &'a [String],
        network: crate::policy::network::Mode,
        layers: Vec<String>,
        pid: u32,
    },
    Connected {
        host: String,
        port: u16,
        address: String,
    },
    Unreachable {
        host: String,
        port: u16,
        cause: &'a str,
    },
    Refused {
        host: String,
        port: Option<u16>,
        reason: String,
        allow: Option<String>,
        quiet: bool,
    },
    /// A secret was sent, once or more on one connection.
    Secret {
        name: &'a str,
        host: String,
    },
    /// A file appeared that would act outside.
    Guard {
        path: String,
        moved_to: Option<String>,
    },
    /// The record reached its limit, and later events are left out.
    Truncated,
    End {
        status: u8,
        signal: Option<i32>,
        error: Option<String>,
    },
}

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: String,
    #[serde(flatten)]
    event: &'a Event<'a>,
}

/// A name for a new run. Names sort by time.
pub fn new_id() -> io::Result<String> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let time = now.replace(['-', ':', 'Z'], "").replace('T', "-");
    Ok(format!("{time}-{}", hex(&crate::sys::random::<4>()?)))
}

/// The record of the current run, with its size so far. It stops at the first write that fails.
pub struct Record(Mutex<Option<(File, usize)>>);

impl Record {
    /// Starts the record. A run goes on without one, after a warning, rather than stop for a full disk.
    pub fn create(state: &Dir, id: &str) -> Self {
        let name = OsString::from(format!("{id}.jsonl"));
        let file = state.make_dir("records".as_ref()).and_then(|dir| dir.create_new(&name, 0o600));
        Self(Mutex::new(file.inspect_err(warn).ok().map(|file| (file, 0))))
    }

    pub fn write(&self, event: &Event) {
        let Ok(mut open) = self.0.lock() else { return };
        let Some((file, size)) = open.as_mut() else { return };
        let is_last = matches!(event, Event::End { .. });
        if *size >= MAX_SIZE && !is_last {
            return;
        }
        let mut text = line(event);
        if *size + text.len() >= MAX_SIZE && !is_last {
            text.extend(line(&Event::Truncated));
        }
        *size += text.len();
        if file.write_all(&text).inspect_err(warn).is_err() {
            *open = None;
        }
    }
}

fn line(event: &Event) -> Vec<u8> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let mut text = serde_json::to_vec(&Line { version: VERSION, time, event }).unwrap_or_default();
    text.push(b'\n');
    text
}

fn warn(error: &io::Error) {
    say(format_args!("this run is not being recorded: {error}"));
}

/// A command line without its secrets: tokens, and the values of options with a secret's name.
pub fn without_secrets(arguments: &[OsString]) -> Vec<String> {
    let mut follows_name = false;
    let clean = |argument: &OsString| {
        let text = argument.to_string_lossy();
        let is_name = |name: &str| !name.contains(' ') && is_secret_name(name.as_bytes());
        let is_option = text.starts_with('-');
        let is_value = std::mem::replace(
            &mut follows_name,
            is_option && !text.contains('=') && is_name(&text),
        );
        let redacted = redact(text.as_bytes());
        match text.split_once('=') {
            _ if is_value && !is_option => REDACTED.into(),
            Some((name, _)) if is_name(name) => format!("{name}={REDACTED}"),
            _ if *redacted == *text.as_bytes() && is_secret_value(&redacted) => REDACTED.into(),
            _ => String::from_utf8_lossy(&redacted).into_owned(),
        }
    };
    arguments.iter().map(clean).collect()
}
