//! One file's difference, in the format that `git diff --binary` writes and `git apply` takes.

use std::{
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
    time::Instant,
};

use flate2::{Compression, write::ZlibEncoder};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use crate::{text::escaped, workspace::objects::Hash};

const CONTEXT: usize = 3;
/// A file with more lines is given as binary, which bounds the memory.
const MAX_LINES: usize = 1_000_000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

pub struct Blob {
    /// As git has it: 100644, 100755 or 120000, in octal.
    pub mode: u32,
    /// For a link, its target.
    pub content: Vec<u8>,
}

/// What a line of a diff is, for whoever colours it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Header,
    Hunk,
    Context,
    Added,
    Removed,
}

/// Takes each line, without its newline.
pub type Sink<'a> = &'a mut dyn FnMut(Part, &[u8]) -> io::Result<()>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// For `git apply`. Text is given byte for byte.
    Exact,
    /// The same, but text that is not UTF-8 is given as binary.
    Utf8,
    /// For reading. A binary file is only named.
    Readable,
}

/// If both sides exist, both are files or both are links.
pub struct FileDiff<'a> {
    pub path: &'a Path,
    pub old: Option<Blob>,
    pub new: Option<Blob>,
    pub hash: Hash,
    /// When to settle for a longer diff, which is as right as the shortest.
    pub deadline: Instant,
}

impl FileDiff<'_> {
    pub fn contents(&self) -> [&[u8]; 2] {
        [&self.old, &self.new].map(|blob| blob.as_ref().map_or(&[][..], |blob| &blob.content))
    }

    /// The numbers of added and of removed lines. `None` for a binary file.
    pub fn count(&self) -> Option<(usize, usize)> {
        let [old, new] = self.lines(Form::Exact)?;
        let edits = self.edits(&old, &new);
        let same = edits.iter().filter(|edit| edit.tag() == DiffTag::Equal);
        let same: usize = same.map(|edit| edit.old_range().len()).sum();
        Some((new.len() - same, old.len() - same))
    }

    pub fn write(&self, form: Form, sink: Sink) -> io::Result<()> {
        let mut header = |line: String| sink(Part::Header, line.as_bytes());
        let (a, b) = (quoted_path("a/", self.path), quoted_path("b/", self.path));
        header(format!("diff --git {a} {b}"))?;
        let mut same_mode = String::new();
        match (&self.old, &self.new) {
            (None, Some(new)) => header(format!("new file mode {:o}", new.mode))?,
            (Some(old), None) => header(format!("deleted file mode {:o}", old.mode))?,
            (Some(old), Some(new)) if old.mode != new.mode => {
                header(format!("old mode {:o}", old.mode))?;
                header(format!("new mode {:o}", new.mode))?;
                if old.content == new.content {
                    return Ok(());
                }
            }
            (old, _) => same_mode.extend(old.iter().map(|old| format!(" {:o}", old.mode))),
        }
        if form != Form::Readable {
            header(format!("index {}..{}{same_mode}", self.id(&self.old), self.id(&self.new)))?;
        }
        let [old, new] = self.contents();
        if old == new {
            return Ok(());
        }
        let named = |blob: &Option<Blob>, name| blob.as_ref().map_or("/dev/null".into(), |_| name);
        let (a, b): (String, String) = (named(&self.old, a), named(&self.new, b));
        match self.lines(form) {
            Some([old, new]) => {
                // A tab ends a name that has a space.
                let end = |name: &str| {
                    if name.contains(' ') && form != Form::Readable { "\t" } else { "" }
                };
                header(format!("--- {a}{}", end(&a)))?;
                header(format!("+++ {b}{}", end(&b)))?;
                let hunks = group_diff_ops(self.edits(&old, &new), CONTEXT);
                hunks.iter().try_for_each(|hunk| write_hunk(hunk, &old, &new, sink))
            }
            None if form == Form::Readable => header(format!("Binary files {a} and {b} differ")),
            None => {
                header("GIT binary patch".into())?;
                // The second part is for applying it in reverse.
                write_literal(new, sink).and_then(|()| write_literal(old, sink))
            }
        }
    }

    fn id(&self, blob: &Option<Blob>) -> String {
        match blob {
            Some(blob) => self.hash.id_of("blob", &blob.content).to_string(),
            None => "00".repeat(self.hash.size()),
        }
    }

    /// Each side's lines with their newlines. `None` if one side is not text.
    fn lines(&self, form: Form) -> Option<[Vec<&[u8]>; 2]> {
        let is_text = |content: &&[u8]| {
            !content.contains(&0)
                && content.iter().filter(|&&byte| byte == b'\n').count() <= MAX_LINES
                && (form != Form::Utf8 || str::from_utf8(content).is_ok())
        };
        let split = |content| <[u8]>::split_inclusive(content, |&byte| byte == b'\n').collect();
        self.contents().iter().all(is_text).then(|| self.contents().map(split))
    }

    /// The edits, each at the place where the one before it ends.
    fn edits(&self, old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
        let edits = capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(self.deadline));
        let (mut old_index, mut new_index) = (0, 0);
        let placed = |edit: DiffOp| {
            let (old_len, new_len) = (edit.old_range().len(), edit.new_range().len());
            let placed = match edit.tag() {
                DiffTag::Equal => DiffOp::Equal { old_index, new_index, len: old_len },
                _ => DiffOp::Replace { old_index, old_len, new_index, new_len },
            };
            (old_index, new_index) = (old_index + old_len, new_index + new_len);
            placed
        };
        edits.into_iter().map(placed).collect()
    }
}

fn write_hunk(hunk: &[DiffOp], old: &[&[u8]], new: &[&[u8]], sink: Sink) -> io::Result<()> {
    let Some((first, last)) = hunk.first().zip(hunk.last()) else { return Ok(()) };
    let place = |start: usize, end: usize| match end - start {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        length => format!("{},{length}", start + 1),
    };
    let old_place = place(first.old_range().start, last.old_range().end);
    let new_place = place(first.new_range().start, last.new_range().end);
    sink(Part::Hunk, format!("@@ -{old_place} +{new_place} @@").as_bytes())?;
    let mut write = |part, sign: &[u8], lines: &[&[u8]]| {
        lines.iter().try_for_each(|line| match line.strip_suffix(b"\n") {
            Some(line) => sink(part, &[sign, line].concat()),
            None => sink(part, &[sign, line].concat())
                .and_then(|()| sink(Part::Context, b"\\ No newline at end of file")),
        })
    };
    for edit in hunk {
        if edit.tag() == DiffTag::Equal {
            write(Part::Context, b" ", &old[edit.old_range()])?;
        } else {
            write(Part::Removed, b"-", &old[edit.old_range()])?;
            write(Part::Added, b"+", &new[edit.new_range()])?;
        }
    }
    Ok(())
}

/// The content compressed, in git's base 85. Each line starts with a letter for its length.
fn write_literal(content: &[u8], sink: Sink) -> io::Result<()> {
    sink(Part::Context, format!("literal {}", content.len()).as_bytes())?;
    let mut packer = ZlibEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(content)?;
    for chunk in packer.finish()?.chunks(52) {
        let length = chunk.len() as u8;
        let mut line = vec![if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 }];
        for group in chunk.chunks(4) {
            let mut word = [0; 4];
            word[..group.len()].copy_from_slice(group);
            let digit = |place| BASE85[(u32::from_be_bytes(word) / 85u32.pow(place) % 85) as usize];
            line.extend((0..5).rev().map(digit));
        }
        sink(Part::Context, &line)?;
    }
    sink(Part::Context, b"")
}

/// In C's quotes if it holds anything but plain text.
fn quoted_path(prefix: &str, path: &Path) -> String {
    let plain = path.to_str().filter(|text| !text.contains(['"', '\\']));
    if let Some(text) = plain.filter(|text| escaped(*text).to_string() == *text) {
        return format!("{prefix}{text}");
    }
    let quote = |&byte: &u8| match byte {
        b'"' | b'\\' | b'\t' | b'\n' | b'\r' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", String::from_iter(path.as_os_str().as_bytes().iter().map(quote)))
}
