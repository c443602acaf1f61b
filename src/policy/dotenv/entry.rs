//! How far an entry reaches beyond its first line. Positions are offsets into the whole text.

pub struct Line<'a> {
    pub start: usize,
    pub text: &'a str,
    pub ending: &'a str,
}

impl Line<'_> {
    fn end(&self) -> usize {
        self.start + self.text.len()
    }
}

/// A line ends with LF, CR LF or CR.
pub fn lines(text: &str) -> Vec<Line<'_>> {
    let (mut lines, mut start) = (Vec::new(), 0);
    while start < text.len() {
        let end = line_end(text, start);
        let next = next_line(text, end);
        lines.push(Line { start, text: &text[start..end], ending: &text[end..next] });
        start = next;
    }
    lines
}

fn line_end(text: &str, from: usize) -> usize {
    text[from..].find(['\n', '\r']).map_or(text.len(), |at| from + at)
}

fn next_line(text: &str, end: usize) -> usize {
    if text[end..].starts_with("\r\n") { end + 2 } else { text.len().min(end + 1) }
}

/// The furthest that any program could take a secret on this line to reach. `values` are the
/// places in the line at which the values of secret names start.
pub fn secret_end(text: &str, line: &Line, values: &[usize]) -> usize {
    let ends = values.iter().filter_map(|value| {
        let from = line.start + value;
        match &line.text.as_bytes()[*value..] {
            [b'"' | b'\'' | b'`', ..] => quotes_end(text, from),
            [b'{' | b'[' | b'(', ..] | [b'$', b'(', ..] => brackets_end(text, from),
            [b'|' | b'>'] | [b'|' | b'>', b'-' | b'+'] => Some(indented_end(text, line)),
            _ => None,
        }
    });
    let armour = line.text.rfind("-----BEGIN").map(|at| {
        let from = line.start + at;
        text[from..].find("-----END").map_or(text.len(), |footer| from + footer)
    });
    let mut end = line_end(text, ends.chain(armour).fold(line.end(), usize::max));
    while end < text.len() && text[..end].ends_with('\\') {
        end = line_end(text, next_line(text, end));
    }
    end
}

/// The end of a well-formed quoted value of several lines, which starts `value` bytes into the line.
pub fn quoted_end(text: &str, line: &Line, value: usize) -> Option<usize> {
    let opens = value > 0 && line.text[value..].starts_with(['"', '\'', '`']);
    let closed = opens.then(|| closing_quote(text, line.start + value, true))??;
    let rest = text[closed..line_end(text, closed)].trim();
    (closed > line.end() && (rest.is_empty() || rest.starts_with('#'))).then_some(closed)
}

/// Just past the quote that closes the one at `open`.
fn closing_quote(text: &str, open: usize, has_escapes: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut at = open + 1;
    while *bytes.get(at)? != bytes[open] {
        at += if has_escapes && bytes[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}

/// dotenv libraries let a backslash escape any quote. A shell does not within single quotes, and
/// joins quoted parts that touch.
fn quotes_end(text: &str, open: usize) -> Option<usize> {
    let bytes = text.as_bytes();
    let (mut at, mut in_shell) = (open, None);
    while let Some(&byte) = bytes.get(at).filter(|byte| !b" \t\r\n,;}".contains(byte)) {
        if b"\"'`".contains(&byte) {
            let Some(closed) = closing_quote(text, at, byte != b'\'') else { break };
            (at, in_shell) = (closed, Some(closed));
        } else {
            at += if byte == b'\\' { 2 } else { 1 };
        }
    }
    closing_quote(text, open, true).max(in_shell)
}

/// Brackets that never close are taken for part of a password on one line.
fn brackets_end(text: &str, from: usize) -> Option<usize> {
    let mut depth = 0;
    let length = text[from..].bytes().position(|byte| {
        depth += i32::from(b"{[(".contains(&byte)) - i32::from(b"}])".contains(&byte));
        depth == 0 && byte != b'$'
    })?;
    Some(from + length)
}

/// The end of a YAML block, which is all the indented and empty lines that follow.
fn indented_end(text: &str, line: &Line) -> usize {
    let mut end = line.end();
    while text[next_line(text, end)..].starts_with([' ', '\t', '\r', '\n']) {
        end = line_end(text, next_line(text, end));
    }
    end
}
