//! Shows how one version of a guarded file differs from another.

use std::time::Duration;

use similar::TextDiff;

use super::version::Version;
use crate::text::escaped;

const MAX_LINES: usize = 200;
const MAX_LINE_LENGTH: usize = 500;

/// A unified diff for `say`, which escapes it. What is left out is said.
pub fn diff(earlier: &Version, now: &Version) -> String {
    let (earlier, now) = (text(earlier), text(now));
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&earlier, &now);
    let diff = diff.unified_diff().missing_newline_hint(false).to_string();
    let lines = Vec::from_iter(diff.lines());
    let shown = lines.iter().take(MAX_LINES).map(|line| format!("{line:.MAX_LINE_LENGTH$}"));
    let mut shown = Vec::from_iter(shown);
    if shown != lines {
        shown.push("(this diff is NOT complete; read the file itself)".into());
    }
    shown.join("\n")
}

/// Escaped already, as a lone carriage return would count as the end of a line.
fn text(version: &Version) -> String {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    match version {
        Version::Absent => String::new(),
        Version::File { content, .. } => (content.split_inclusive(|&byte| byte == b'\n'))
            .map(|line| line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line))
            .map(|line| format!("{}\n", escaped(OsStr::from_bytes(line))))
            .collect(),
        Version::Link(target) => format!("(a link to {})\n", escaped(target)),
        Version::Other(_) => "(this cannot be shown; look at it yourself)\n".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> Version {
        Version::File { content: text.into(), mode: 0o644 }
    }

    #[test]
    fn nothing_is_hidden_by_a_control_character_or_by_length() {
        let shown = diff(&file("a\n"), &file("a\ntrap\r\x1b[2Kfine\n"));
        assert_eq!(shown, "@@ -1 +1,2 @@\n a\n+trap\\r\\u{1b}[2Kfine");
        for long in ["\n".repeat(MAX_LINES), " ".repeat(MAX_LINE_LENGTH)] {
            assert!(diff(&file(""), &file(&format!("{long}trap"))).contains("NOT complete"));
        }
    }
}
