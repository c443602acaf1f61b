//! Tells the keys that a person presses from the rest of a terminal's input: replies, pastes and events.

use std::time::{Duration, Instant};

use super::sequences::{ESC, Piece, Splitter, numbers};

/// A key that a person presses has at least this much silence on each side.
pub const PAUSE: Duration = Duration::from_millis(40);
/// After this much silence a reply or a paste counts as ended. Alt-] looks like the start of a reply.
const ABANDONED: Duration = Duration::from_secs(5);

const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";

/// What one read of the terminal held.
#[derive(Debug, PartialEq)]
pub enum Input {
    /// No key went down: one was released, a modifier was pressed, the mouse moved or the focus changed.
    Event,
    /// Keys, each as the byte that a plain terminal sends.
    Keys(Vec<u8>),
    /// A paste, a reply, or a key that we have no use for.
    Other,
}

#[derive(Default)]
pub struct Keyboard {
    splitter: Splitter,
    is_in_paste: bool,
    /// When the last input came that was more than an event.
    pub last_input: Option<Instant>,
}

impl Keyboard {
    pub fn has_paused(&self, time: Duration, now: Instant) -> bool {
        self.last_input.is_none_or(|last| now >= last + time)
    }

    pub fn read(&mut self, bytes: &[u8], now: Instant) -> Input {
        let was_escape_key = self.splitter.unfinished() == Some(&[]) && self.has_paused(PAUSE, now);
        if self.has_paused(ABANDONED, now) || (was_escape_key && !self.is_in_paste) {
            *self = Self::default();
        }
        let mut is_other = self.is_in_paste || !self.splitter.is_at_boundary();
        let mut keys = Vec::new();
        self.splitter.split(bytes, |piece| match piece {
            Piece::Text(text) => keys.extend(text),
            Piece::Sequence(sequence) => {
                if sequence == &PASTE_START[1..] || sequence == &PASTE_END[1..] {
                    self.is_in_paste = sequence == &PASTE_START[1..];
                }
                match decode(sequence) {
                    Input::Event => {}
                    Input::Keys(key) => keys.extend(key),
                    Input::Other => is_other = true,
                }
            }
        });
        let input = match bytes {
            [ESC] if !is_other => Input::Keys(vec![ESC]),
            _ if is_other || !self.splitter.is_at_boundary() => Input::Other,
            _ if keys.is_empty() => return Input::Event,
            _ => Input::Keys(keys),
        };
        self.last_input = Some(now);
        input
    }
}

/// Agents switch on the kitty protocol or xterm's `modifyOtherKeys`, where a control key is a sequence.
fn decode(sequence: &[u8]) -> Input {
    /// The kitty protocol's codes for Shift, Control, Alt and the like, and for the locks.
    const MODIFIER_KEYS: [std::ops::RangeInclusive<u32>; 2] = [57441..=57454, 57358..=57360];
    match sequence {
        b"[I" | b"[O" | [b'[', b'<', .., b'M' | b'm'] => Input::Event,
        [b'[', b'2', b'7', b';', list @ .., b'~'] => match Vec::from_iter(numbers(list))[..] {
            [Some(modifiers), Some(code)] => with_control(code, modifiers),
            _ => Input::Other,
        },
        [b'[', list @ .., b'u'] => {
            let mut fields = list.split(|&byte| byte == b';');
            let (codes, state) = (fields.next().unwrap_or_default(), fields.next().unwrap_or(b"1"));
            // A key of another alphabet also names the Latin one in its place.
            let codes = Vec::from_iter(codes.split(|&byte| byte == b':').flat_map(numbers));
            let code = match codes[..] {
                [Some(0x80..), _, Some(latin)] => latin,
                [Some(code), ..] => code,
                _ => return Input::Other,
            };
            if state.ends_with(b":3") || MODIFIER_KEYS.iter().any(|keys| keys.contains(&code)) {
                return Input::Event;
            }
            with_control(code, numbers(state).next().flatten().unwrap_or(1))
        }
        _ => Input::Other,
    }
}

/// `modifiers` is one more than a set of bits.
fn with_control(code: u32, modifiers: u32) -> Input {
    const CONTROL: u32 = 4;
    const LOCKS: u32 = 64 | 128;
    match u8::try_from(code) {
        Ok(key @ (b'A'..=b'_' | b'a'..=b'z')) if modifiers.wrapping_sub(1) & !LOCKS == CONTROL => {
            Input::Keys(vec![key & 0x1f])
        }
        _ => Input::Other,
    }
}

/// Takes the marks off a paste, for a command that has not asked for them.
#[derive(Default)]
pub struct PasteMarks {
    /// Whether the start of the present paste was taken off.
    is_in_paste: bool,
    /// What may be the first part of the paste's end.
    held_back: Vec<u8>,
}

impl PasteMarks {
    pub fn pass_on(&mut self, bytes: &[u8], are_unwanted: bool, to_command: &mut Vec<u8>) {
        let bytes = [&std::mem::take(&mut self.held_back), bytes].concat();
        let mut rest = &bytes[..];
        while let Some(&byte) = rest.first() {
            let is_mark = rest.starts_with(PASTE_START) || rest.starts_with(PASTE_END);
            if is_mark && (are_unwanted || self.is_in_paste) {
                self.is_in_paste = rest.starts_with(PASTE_START);
                rest = &rest[PASTE_END.len()..];
            } else if self.is_in_paste && PASTE_END.starts_with(rest) {
                self.held_back = rest.into();
                return;
            } else {
                to_command.push(byte);
                rest = &rest[1..];
            }
        }
    }
}
