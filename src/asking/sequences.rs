//! Cuts what goes to or comes from a terminal into text and escape sequences.

pub const ESC: u8 = 0x1b;
const BELL: u8 = 0x07;
/// Both abort a sequence.
const CANCEL: u8 = 0x18;
const SUBSTITUTE: u8 = 0x1a;
/// How much of one sequence is kept.
pub const MAX_SEQUENCE: usize = 4096;

pub enum Piece<'a> {
    /// Characters and single control bytes.
    Text(&'a [u8]),
    /// A whole sequence, without its first ESC.
    Sequence(&'a [u8]),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    Escape,
    /// After `ESC [`.
    Control,
    /// In a sequence that carries text, such as a title.
    String,
    EscapeInString,
}

#[derive(Default)]
pub struct Splitter {
    state: State,
    sequence: Vec<u8>,
    /// How many bytes the last UTF-8 character still lacks.
    missing: u32,
}

impl Splitter {
    /// Whether the stream is between two characters or sequences.
    pub fn is_at_boundary(&self) -> bool {
        self.state == State::Text && self.missing == 0
    }

    /// The start of the sequence that the stream is in, without its ESC.
    pub fn unfinished(&self) -> Option<&[u8]> {
        (self.state != State::Text).then_some(&self.sequence)
    }

    pub fn split(&mut self, mut bytes: &[u8], mut visit: impl FnMut(Piece)) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.state == State::Text && byte != ESC {
                let length = bytes.iter().position(|&byte| byte == ESC).unwrap_or(bytes.len());
                let text;
                (text, bytes) = bytes.split_at(length);
                self.count_missing(text);
                visit(Piece::Text(text));
                continue;
            }
            bytes = rest;
            if self.advance(byte) {
                self.state = State::Text;
                visit(Piece::Sequence(&self.sequence));
            }
        }
    }

    fn count_missing(&mut self, text: &[u8]) {
        for byte in &text[text.len().saturating_sub(4)..] {
            self.missing = match byte.leading_ones() {
                1 => self.missing.saturating_sub(1),
                length @ 2..=4 => length - 1,
                _ => 0,
            };
        }
    }

    /// Returns whether `byte` completes a sequence.
    fn advance(&mut self, byte: u8) -> bool {
        let mut is_complete = false;
        match (self.state, byte) {
            (_, CANCEL | SUBSTITUTE) => self.state = State::Text,
            (State::String, ESC) => self.state = State::EscapeInString,
            (State::String, _) => is_complete = byte == BELL && self.sequence.starts_with(b"]"),
            // A sequence that is to pass through tmux has each ESC doubled.
            (State::EscapeInString, ESC) => self.state = State::String,
            (State::EscapeInString, b'\\') => is_complete = true,
            (State::EscapeInString, _) => {
                self.begin();
                return self.advance(byte);
            }
            (State::Text, _) | (_, ESC) => {
                self.begin();
                return false;
            }
            (State::Escape, b'[') if self.sequence.is_empty() => self.state = State::Control,
            (State::Escape, b']' | b'P' | b'X' | b'^' | b'_' | b'k')
                if self.sequence.is_empty() =>
            {
                self.state = State::String;
            }
            // A terminal obeys these at once, and they are no part of the sequence.
            (State::Escape | State::Control, ..0x20 | 0x7f) => return false,
            (State::Escape, _) => is_complete = byte >= 0x30,
            (State::Control, _) => is_complete = byte >= 0x40,
        }
        if self.sequence.len() < MAX_SEQUENCE {
            self.sequence.push(byte);
        }
        is_complete
    }

    fn begin(&mut self) {
        (self.state, self.missing) = (State::Escape, 0);
        self.sequence.clear();
    }
}

/// The parameters in `1;2:3`, each without what follows a colon. One that is no number is `None`.
pub fn numbers(parameters: &[u8]) -> impl Iterator<Item = Option<u32>> {
    parameters.split(|&byte| byte == b';').map(|parameter| {
        let first = parameter.split(|&byte| byte == b':').next()?;
        str::from_utf8(first).ok()?.parse().ok()
    })
}
