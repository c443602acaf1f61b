//! Scrubs a file of any size, one piece at a time.
//!
//! A piece ends only where scrubbing the two sides apart gives the same as scrubbing them together,
//! so no secret is cut in two.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use super::scrub::{Strictness, scrub};

const PIECE: usize = 2 << 20;
/// How much is compared on each side of a cut. The longest secret, a 16,384-bit RSA key, has 13 kB.
pub const CONTEXT: usize = 32 << 10;
/// How many places are tried for a cut before more is read, and how far apart they are.
const ATTEMPTS: usize = 16;
const STEP: usize = 1009;

/// What a file has held so far.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Findings {
    pub has_secret: bool,
    pub is_binary: bool,
}

pub struct Scrubber<R> {
    source: R,
    unscrubbed: Vec<u8>,
    piece: usize,
    pub findings: Findings,
}

impl<R: Read> Scrubber<R> {
    /// `findings` are those of the part of the file that comes before `source`.
    pub fn new(source: R, findings: Findings) -> Self {
        Self { source, unscrubbed: Vec::new(), piece: PIECE, findings }
    }

    /// The next clean piece. It is empty at the end.
    pub fn next_piece(&mut self) -> io::Result<Vec<u8>> {
        let cut = loop {
            let read =
                (&mut self.source).take(self.piece as u64).read_to_end(&mut self.unscrubbed)?;
            if read < self.piece {
                break self.unscrubbed.len();
            } else if let Some(cut) = find_cut(&self.unscrubbed) {
                break cut;
            }
        };
        let rest = self.unscrubbed.split_off(cut);
        let piece = std::mem::replace(&mut self.unscrubbed, rest);
        let clean = scrub(&piece, Strictness::Prose);
        self.findings.has_secret |= clean.is_some();
        self.findings.is_binary |= piece.contains(&0);
        Ok(clean.unwrap_or(piece))
    }
}

fn find_cut(text: &[u8]) -> Option<usize> {
    let last = text.len().checked_sub(CONTEXT)?;
    (1..=last)
        .rev()
        .step_by(STEP)
        .take(ATTEMPTS)
        .find(|&cut| can_be_cut(&text[cut.saturating_sub(CONTEXT)..cut], &text[cut..cut + CONTEXT]))
}

/// Whether two neighbouring texts can be scrubbed apart.
pub fn can_be_cut(before: &[u8], after: &[u8]) -> bool {
    let clean = |text: &[u8]| scrub(text, Strictness::Prose).unwrap_or_else(|| text.to_vec());
    [clean(before), clean(after)].concat() == clean(&[before, after].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL_PIECE: usize = 40 << 10;

    fn pieces(text: &[u8]) -> Vec<Vec<u8>> {
        let mut scrubber =
            Scrubber { piece: SMALL_PIECE, ..Scrubber::new(text, Findings::default()) };
        let pieces = std::iter::repeat_with(|| scrubber.next_piece().unwrap());
        pieces.take_while(|piece| !piece.is_empty()).collect()
    }

    #[test]
    fn a_secret_is_found_wherever_a_piece_would_end() {
        let body = "QUFB\n".repeat(600);
        let key = format!("-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----");
        for secret in [&key, "ghp_0123456789", "password = \"two words\"", "https://me:pw@host/"] {
            for inside in [3, secret.len() / 2, secret.len() - 3] {
                let before = " ".repeat(SMALL_PIECE - CONTEXT - inside);
                let text = format!("{before}{secret}{}", " ".repeat(CONTEXT + 99)).into_bytes();
                let (pieces, whole) = (pieces(&text), scrub(&text, Strictness::Prose).unwrap());
                assert!(pieces.len() > 1 && pieces.concat() == whole, "{secret:.30} at {inside}");
            }
        }
    }

    #[test]
    fn one_long_line_is_taken_in_pieces_too() {
        let text = "x".repeat(5 * SMALL_PIECE).into_bytes();
        let pieces = pieces(&text);
        assert!(pieces.concat() == text && pieces.iter().all(|it| it.len() <= 2 * SMALL_PIECE));
    }
}
