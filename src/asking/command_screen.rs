//! Follows what the command does to the terminal, so that our screen can be shown on a clean one,
//! and the command's can be put back.
//!
//! Ours goes on the alternate screen, and the terminal itself keeps the main one. Only a command that
//! is on the alternate screen needs a copy of its text, so only then is its output emulated.

use super::{
    screen_copy::{ScreenCopy, Size},
    sequences::{ESC, MAX_SEQUENCE, Piece, Splitter, numbers},
};

const ORIGIN: u32 = 6;
const WRAP: u32 = 7;
const CURSOR: u32 = 25;
const SIDE_MARGINS: u32 = 69;
const PASTE_MARKS: u32 = 2004;
/// While this is set, the terminal shows no update.
const FRAME: u32 = 2026;
const MOUSE: [u32; 4] = [9, 1000, 1002, 1003];
const ALTERNATE: [u32; 3] = [47, 1047, 1049];

const SHIFT_OUT: u8 = 0x0e;
const SHIFT_IN: u8 = 0x0f;
/// What the line-drawing character set has in place of `j` to `x`.
const LINES: [&str; 15] =
    ["┘", "┐", "┌", "└", "┼", "⎺", "⎻", "─", "⎼", "⎽", "├", "┤", "┴", "┬", "│"];

/// Sent whatever we saw the command do. In order: no insert mode, no origin mode, no wrapping, no
/// side margins, no scroll region, no open frame, a visible cursor, marked pastes, ASCII in use, digits
/// on the keypad, no link, and plain text.
const CLEAN: &str = "\x1b[4l\x1b[?6l\x1b[?7l\x1b[?69l\x1b[r\x1b[?2026l\x1b[?25h\x1b[?2004h\
    \x1b(B\x0f\x1b>\x1b]8;;\x1b\\\x1b[m";

/// How the command's terminal differs from a new one. A sequence is kept as the command wrote it.
#[derive(Default)]
struct Modes {
    inserts: bool,
    has_origin: bool,
    never_wraps: bool,
    hides_cursor: bool,
    has_side_margins: bool,
    marks_pastes: bool,
    is_in_frame: bool,
    has_keypad_codes: bool,
    uses_kitty_keys: bool,
    is_shifted_out: bool,
    mouse: Option<u32>,
    scroll_region: Option<Vec<u8>>,
    side_margins: Option<Vec<u8>>,
    /// G0 and G1.
    character_sets: [Option<Vec<u8>>; 2],
    /// The default foreground and background.
    colours: [Option<Vec<u8>>; 2],
}

pub struct CommandScreen {
    size: Size,
    modes: Modes,
    /// The alternate screen, while the command is on it.
    alternate: Option<Box<ScreenCopy>>,
    /// Set whenever the output may have switched the marks around a paste off.
    pub may_have_unmarked_pastes: bool,
}

impl CommandScreen {
    pub fn new(size: Size) -> Self {
        Self { size, modes: Modes::default(), alternate: None, may_have_unmarked_pastes: false }
    }

    pub fn marks_pastes(&self) -> bool {
        self.modes.marks_pastes
    }

    pub fn is_in_frame(&self) -> bool {
        self.modes.is_in_frame
    }

    pub fn resize(&mut self, size: Size) {
        if std::mem::replace(&mut self.size, size) == size {
            return;
        }
        // A terminal drops them too.
        (self.modes.scroll_region, self.modes.side_margins) = (None, None);
        self.alternate.iter_mut().for_each(|copy| copy.resize(size));
    }

    pub fn follow(&mut self, piece: Piece) {
        match piece {
            Piece::Text(text) => self.follow_text(text),
            Piece::Sequence(sequence) => {
                self.alternate.iter_mut().for_each(|copy| copy.follow_sequence(sequence));
                self.follow_sequence(sequence);
            }
        }
    }

    fn follow_text(&mut self, text: &[u8]) {
        // Some terminals take this byte for `ESC [`.
        self.may_have_unmarked_pastes |= text.contains(&0x9b);
        let modes = &mut self.modes;
        if modes.character_sets == [None, None] {
            self.alternate.iter_mut().for_each(|copy| copy.follow_text(text));
            return;
        }
        for &byte in text {
            if [SHIFT_IN, SHIFT_OUT].contains(&byte) {
                modes.is_shifted_out = byte == SHIFT_OUT;
            }
            let set = modes.character_sets[usize::from(modes.is_shifted_out)].as_ref();
            let line = LINES.get(usize::from(byte.wrapping_sub(b'j')));
            let line = line.filter(|_| set.is_some_and(|set| set.ends_with(b"0")));
            if let Some(copy) = &mut self.alternate {
                copy.follow_text(line.map_or(&[byte], |line| line.as_bytes()));
            }
        }
    }

    fn follow_sequence(&mut self, sequence: &[u8]) {
        let (modes, kept) = (&mut self.modes, || Some(sequence.to_vec()));
        match sequence {
            [b'[', .., b'm'] => {}
            [b'[', b'?', list @ .., last @ (b'h' | b'l')] => {
                numbers(list).flatten().for_each(|mode| self.set_mode(mode, *last == b'h'));
            }
            // This restores saved modes, whose values we do not know.
            [b'[', b'?', .., b'r'] => self.may_have_unmarked_pastes = true,
            [b'[', b'>' | b'=', .., b'u'] => modes.uses_kitty_keys = true,
            b"[4h" | b"[4l" => modes.inserts = sequence.ends_with(b"h"),
            [b'[', list @ .., b'r'] if is_plain(list) => modes.scroll_region = kept(),
            [b'[', list @ .., b's'] if is_plain(list) && modes.has_side_margins => {
                modes.side_margins = kept();
            }
            b"=" | b">" => modes.has_keypad_codes = sequence == b"=",
            b"(B" | b")B" => modes.character_sets[usize::from(sequence[0] == b')')] = None,
            [first @ (b'(' | b')'), ..] => {
                modes.character_sets[usize::from(*first == b')')] = kept()
            }
            [b']', b'1', which @ (b'0' | b'1'), b';', first, ..] if *first != b'?' => {
                modes.colours[usize::from(which - b'0')] = kept();
            }
            [b']', b'1', b'1', which @ (b'0' | b'1'), ESC | 0x07 | b';', ..] => {
                modes.colours[usize::from(which - b'0')] = None;
            }
            // A soft reset.
            b"[!p" => {
                let Modes { marks_pastes, uses_kitty_keys, mouse, colours, .. } =
                    std::mem::take(modes);
                *modes =
                    Modes { marks_pastes, uses_kitty_keys, mouse, colours, ..Modes::default() };
                self.may_have_unmarked_pastes = true;
            }
            b"c" => *self = Self { may_have_unmarked_pastes: true, ..Self::new(self.size) },
            _ => self.may_have_unmarked_pastes |= sequence.len() == MAX_SEQUENCE,
        }
    }

    fn set_mode(&mut self, mode: u32, is_on: bool) {
        let modes = &mut self.modes;
        match mode {
            ORIGIN => modes.has_origin = is_on,
            WRAP => modes.never_wraps = !is_on,
            CURSOR => modes.hides_cursor = !is_on,
            SIDE_MARGINS => (modes.has_side_margins, modes.side_margins) = (is_on, None),
            FRAME => modes.is_in_frame = is_on,
            PASTE_MARKS => {
                modes.marks_pastes = is_on;
                self.may_have_unmarked_pastes |= !is_on;
            }
            _ if MOUSE.contains(&mode) => modes.mouse = is_on.then_some(mode),
            _ if ALTERNATE.contains(&mode) && !is_on => self.alternate = None,
            _ if ALTERNATE.contains(&mode) && self.alternate.is_none() => {
                let mut copy = Box::new(ScreenCopy::new(self.size));
                modes.scroll_region.iter().for_each(|region| copy.follow_sequence(region));
                self.alternate = Some(copy);
            }
            _ => {}
        }
    }

    /// What gives us a clean screen. `output` has cut the command's output so far.
    pub fn leave(&self, output: &Splitter) -> Vec<u8> {
        let modes = &self.modes;
        let mut out = String::new();
        if !output.is_at_boundary() {
            out.push('\x18');
        }
        // Ends a string that the terminal may still be reading.
        out.push_str("\x1b\\");
        if self.alternate.is_none() {
            // This saves the cursor and the text's attributes too.
            out.push_str("\x1b[?1049h");
        }
        out.push_str(CLEAN);
        if let Some(mode) = modes.mouse {
            out.push_str(&format!("\x1b[?{mode}l"));
        }
        if modes.uses_kitty_keys {
            out.push_str("\x1b[>0u");
        }
        // Only if the command set them, since the user's shell may have set them too.
        if modes.colours != [None, None] {
            out.push_str("\x1b]110\x1b\\\x1b]111\x1b\\");
        }
        out.into_bytes()
    }

    /// What undoes [`Self::leave`] and all that we drew.
    pub fn come_back(&self, output: &Splitter) -> Vec<u8> {
        let (modes, mut out) = (&self.modes, Vec::new());
        let mut add = |is_needed: bool, text: &[u8]| out.extend(if is_needed { text } else { &[] });
        let copy = self.alternate.as_deref();
        // Each screen has its own stack of these.
        add(modes.uses_kitty_keys, b"\x1b[<u");
        add(true, b"\x1b[?7h");
        add(true, &copy.map(ScreenCopy::cells).unwrap_or_default());
        // These move the cursor, so they come before it is put back.
        add(modes.has_side_margins, b"\x1b[?69h");
        add(true, &replayed([&modes.side_margins, &modes.scroll_region]));
        add(modes.has_origin, b"\x1b[?6h");
        add(true, &copy.map_or("\x1b[?1049l".into(), |copy| self.cursor_of(copy)));
        add(true, if modes.hides_cursor { b"\x1b[?25l" } else { b"\x1b[?25h" });
        add(modes.never_wraps, b"\x1b[?7l");
        add(modes.inserts, b"\x1b[4h");
        add(modes.has_keypad_codes, b"\x1b=");
        add(true, modes.mouse.map(|mode| format!("\x1b[?{mode}h")).unwrap_or_default().as_bytes());
        add(true, &replayed(modes.character_sets.iter().chain(&modes.colours)));
        add(modes.is_shifted_out, &[SHIFT_OUT]);
        out.extend(self.paste_mode());
        out.extend(replayed([&output.unfinished().map(Vec::from)]));
        out
    }

    /// What sets the marks around a paste as the command wants them.
    pub fn paste_mode(&self) -> &'static [u8] {
        if self.modes.marks_pastes { b"\x1b[?2004h" } else { b"\x1b[?2004l" }
    }

    fn cursor_of(&self, copy: &ScreenCopy) -> Vec<u8> {
        // In origin mode, rows count from the top of the region.
        let region = self.modes.scroll_region.as_ref().filter(|_| self.modes.has_origin);
        let top = region.and_then(|region| numbers(&region[1..]).next()?);
        copy.cursor(top.unwrap_or(1).max(1))
    }
}

fn is_plain(parameters: &[u8]) -> bool {
    parameters.iter().all(|byte| byte.is_ascii_digit() || *byte == b';')
}

fn replayed<'a>(sequences: impl IntoIterator<Item = &'a Option<Vec<u8>>>) -> Vec<u8> {
    sequences.into_iter().flatten().flat_map(|sequence| [&[ESC], &sequence[..]].concat()).collect()
}
