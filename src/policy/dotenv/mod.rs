//! Takes the secrets out of a `.env` file.
//!
//! Programs disagree on where an entry ends. So every line is judged as if an entry began there,
//! whatever came before it, and a line is masked if any such reading puts a secret in it.

mod entry;
mod line;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsStr;

use super::wildcard::matches_any;
pub use values::values;

pub const MARKER: &str = "secret-hidden-by-agent-sandbox";
/// With the copies that editors and people keep beside them.
pub const NAMES: &[&str] = &[
    ".env",
    ".env.*",
    ".env-*",
    ".env_*",
    ".env~",
    "#.env*#",
    "*.env",
    "*.env~",
    "*.env.local",
    "*.env.bak",
    ".envrc",
    ".envrc.*",
    ".envrc~",
    ".flaskenv",
    ".dev.vars",
    ".dev.vars.*",
];
/// In such a file a secret's name holds an example, and only the value counts.
const EXAMPLES: [&str; 8] = [
    "*.example",
    "*.sample",
    "*.template",
    "*.dist",
    "example.env",
    "sample.env",
    "template.env",
    "*.example.env",
];

/// Ways to write the secret `hunter2`, which the property test and the fuzzer plant among other lines.
#[cfg(any(test, fuzzing))]
pub const PLANTED: [&str; 24] = [
    "API_KEY=hunter2",
    "\u{feff}export db_password = 'hunter2' # note",
    "# OLD_TOKEN=hunter2",
    "# the old password: hunter2",
    "export A=1 DB_TOKEN=hunter2",
    "export VERIFY_JWT=false DB_TOKEN=hunter2",
    "API_KEY: hunter2",
    "API_KEY=1,hunter2",
    "API_KEY=1 hunter2",
    "API_KEY=''hunter2",
    "API_KEY=#hunter2",
    "API_KEY=${OTHER:-hunter2}",
    "API_KEY=\"a\\\"\nhunter2\"",
    "API_KEY='a'\\''b\nB=hunter2'",
    "API_KEY=a\\\nhunter2",
    "API_KEY=$(cat <<END\nhunter2\nEND\n)",
    "CREDENTIALS={\n  \"a\": \"hunter2\"\n}",
    "secret: |\n  hunter2",
    "K=-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----",
    "DB='{\"password\":\"hunter2\"}'",
    "DB=\"{\\\"password\\\": \\\"hunter2\\\"}\"",
    "DB=Server=db;Password=hunter2;",
    "URL=db://me:hunter2@host",
    "HEADER=-H Authorization: Bearer hunter2",
];

pub fn is_named(name: &OsStr) -> bool {
    matches_any(NAMES, name.as_encoded_bytes())
}

/// What stands for a file that cannot be judged.
pub fn masked_whole() -> Vec<u8> {
    format!("# {MARKER}\n").into()
}

/// The file with a marker for each secret, or `None` if it has none.
pub fn masked(file_name: &OsStr, content: &[u8]) -> Option<Vec<u8>> {
    // UTF-16 without a byte order mark passes for UTF-8, but has NULs.
    let Some(text) = str::from_utf8(content).ok().filter(|text| !text.contains('\0')) else {
        return Some(masked_whole());
    };
    let is_example = matches_any(&EXAMPLES, file_name.as_encoded_bytes());
    let lines = entry::lines(text);
    let secrets = Vec::from_iter(lines.iter().map(|line| line::find_secret(line.text, is_example)));
    let (mut clean, mut masked_until) = (String::new(), 0);
    for (index, (line, secret)) in lines.iter().zip(&secrets).enumerate() {
        let (kept, end) = match secret {
            Some(secret) => (secret.kept, entry::secret_end(text, line, &secret.values)),
            // An innocent name may hold lines of which one has a secret. Masking that line alone
            // could take the closing quote away.
            None => {
                let later = lines.iter().zip(&secrets).skip(index + 1);
                let holds_secret = |end: &usize| {
                    later.clone().take_while(|(line, _)| line.start < *end).any(|it| it.1.is_some())
                };
                let kept = line::name_length(line.text);
                (kept, entry::quoted_end(text, line, kept).filter(holds_secret).unwrap_or(0))
            }
        };
        if line.start >= masked_until && end > line.start {
            let start = if kept == 0 { "# " } else { &line.text[..kept] };
            clean.extend([start, MARKER, line.ending]);
        } else if line.start >= masked_until {
            clean.extend([line.text, line.ending]);
        }
        masked_until = masked_until.max(end);
    }
    (masked_until > 0).then(|| clean.into())
}
