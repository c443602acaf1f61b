//! A copy of the command's alternate screen, from which it is painted again.
//!
//! The emulator forgets some looks that agents use: bold with dim, a line through the text, a link. So
//! each look is kept here as the command wrote it, and the emulator gets its number in place of a colour.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU16,
};

use vt100::{Cell, Color, Parser};

use super::sequences::{ESC, MAX_SEQUENCE, numbers};

/// The terminal's rows and columns.
pub type Size = (u16, u16);

/// Roughly the memory that the looks may take. Past it, text of a new look comes back plain.
const MAX_BYTES: usize = 16 << 20;

const UNDERLINE: u32 = 4;
const BLINK: u32 = 5;
const FOREGROUND: u32 = 38;
const BACKGROUND: u32 = 48;
const OVERLINE: u32 = 53;
const UNDERLINE_COLOUR: u32 = 58;
const LINK: u32 = u32::MAX;
const NO_LINK: &[u8] = b"\x1b]8;;\x1b\\";

/// For each attribute that is on, the sequence that switched it on.
type Look = BTreeMap<u32, Vec<u8>>;

pub struct ScreenCopy {
    emulator: Parser,
    /// By number. The first is plain.
    looks: Vec<Look>,
    numbers: HashMap<Look, u32>,
    bytes: usize,
}

impl ScreenCopy {
    pub fn new(size: Size) -> Self {
        let (rows, columns) = emulated_size(size);
        let emulator = Parser::new(rows, columns, 0);
        Self { emulator, looks: vec![Look::new()], numbers: [(Look::new(), 0)].into(), bytes: 0 }
    }

    pub fn resize(&mut self, size: Size) {
        let (rows, columns) = emulated_size(size);
        self.emulator.set_size(rows, columns);
    }

    pub fn follow_text(&mut self, text: &[u8]) {
        self.emulator.process(text);
    }

    /// `sequence` lacks its first ESC.
    pub fn follow_sequence(&mut self, sequence: &[u8]) {
        match sequence {
            _ if sequence.len() == MAX_SEQUENCE => {}
            [b'[', list @ .., b'm'] if list.iter().all(|byte| (b'0'..=b';').contains(byte)) => {
                self.change_look(|look| set_attributes(look, list));
            }
            [b']', b'8', b';', .., b';', 0x07] | [b']', b'8', b';', .., b';', ESC, b'\\'] => {
                self.change_look(|look| drop(look.remove(&LINK)));
            }
            [b']', b'8', b';', ..] => {
                self.change_look(|look| drop(look.insert(LINK, [&[ESC], sequence].concat())));
            }
            // A long repeat would let a few bytes keep the supervisor busy.
            [.., b'b'] if sequence.len() > 5 => {}
            // No other string changes a cell.
            _ if sequence.ends_with(b"\x07") || sequence.contains(&ESC) => {}
            // The emulator would read on past its end, and could gather all later text as a string.
            _ if !sequence.is_ascii() => {}
            _ => {
                self.emulator.process(&[ESC]);
                self.emulator.process(sequence);
            }
        }
    }

    fn change_look(&mut self, change: impl FnOnce(&mut Look)) {
        let mut look = self.look(self.emulator.screen().fgcolor()).clone();
        change(&mut look);
        if !self.numbers.contains_key(&look) && self.bytes < MAX_BYTES {
            self.bytes += 1024 + 2 * look.values().map(Vec::len).sum::<usize>();
            self.numbers.insert(look.clone(), self.looks.len() as u32);
            self.looks.push(look.clone());
        }
        let [_, red, green, blue] = self.numbers.get(&look).unwrap_or(&0).to_be_bytes();
        self.emulator.process(format!("\x1b[38;2;{red};{green};{blue}m").as_bytes());
    }

    fn look(&self, colour: Color) -> &Look {
        let Color::Rgb(red, green, blue) = colour else { return &self.looks[0] };
        let number = u32::from_be_bytes([0, red, green, blue]);
        self.looks.get(number as usize).unwrap_or(&self.looks[0])
    }

    /// What paints every cell, on a terminal that wraps and has no margins.
    pub fn cells(&self) -> Vec<u8> {
        let screen = self.emulator.screen();
        let (rows, columns) = screen.size();
        let (mut out, mut present) = (b"\x1b[m\x1b[2J".to_vec(), Look::new());
        let mut is_in_place = false;
        for row in 0..rows.into() {
            for column in 0..columns.into() {
                let Some(cell) = screen.cell(row, column) else { continue };
                let look = self.look_of(cell);
                if cell.is_wide_continuation() || (!cell.has_contents() && look.is_empty()) {
                    is_in_place = false;
                    continue;
                }
                if !is_in_place {
                    out.extend(format!("\x1b[{};{}H", row + 1, column + 1).bytes());
                }
                out.extend(switch(&present, &look));
                present = look;
                out.extend(if cell.has_contents() { cell.contents() } else { "\x1b[X" }.bytes());
                // Terminals differ on the width of any other character.
                is_in_place = cell.contents().len() == 1;
            }
            is_in_place &= screen.row_wrapped(row);
        }
        out.extend(switch(&present, &Look::new()));
        out
    }

    /// An erased cell takes only the background.
    fn look_of(&self, cell: &Cell) -> Look {
        let mut look = self.look(cell.fgcolor()).clone();
        look.retain(|attribute, _| cell.has_contents() || *attribute == BACKGROUND);
        look
    }

    /// What puts the cursor and its look back, after [`Self::cells`]. The terminal counts rows from `top`.
    pub fn cursor(&self, top: u32) -> Vec<u8> {
        let screen = self.emulator.screen();
        let (row, column) = screen.cursor_position();
        let line = (u32::from(row) + 2).saturating_sub(top);
        let mut out = format!("\x1b[{line};{}H", column + 1).into_bytes();
        let mut present = Look::new();
        // Only writing the last cell leaves the cursor past it.
        if column == u16::from(screen.size().1)
            && let Some(last) = screen.cell(row, column - 1).filter(|cell| cell.has_contents())
        {
            present = self.look_of(last);
            out.extend(switch(&Look::new(), &present));
            out.extend(last.contents().bytes());
        }
        out.extend(switch(&present, self.look(screen.fgcolor())));
        out
    }
}

/// Applies the parameters of `ESC [ ... m`.
fn set_attributes(look: &mut Look, list: &[u8]) {
    let parameters = Vec::from_iter(list.split(|&byte| byte == b';'));
    let mut rest = &parameters[..];
    while let Some(first) = rest.first() {
        let length = match rest {
            [b"38" | b"48" | b"58", b"5", ..] => 3,
            [b"38" | b"48" | b"58", b"2", ..] => 5,
            _ => 1,
        };
        let own;
        (own, rest) = rest.split_at(length.min(rest.len()));
        let sequence = [b"\x1b[", &own.join(&b';')[..], b"m"].concat();
        match numbers(first).next().flatten().unwrap_or(0) {
            0 => look.retain(|attribute, _| *attribute == LINK),
            UNDERLINE if *first == b"4:0" => drop(look.remove(&UNDERLINE)),
            UNDERLINE | 21 => drop(look.insert(UNDERLINE, sequence)),
            BLINK | 6 => drop(look.insert(BLINK, sequence)),
            code @ (1..=9 | OVERLINE | UNDERLINE_COLOUR) => drop(look.insert(code, sequence)),
            // Neither bold nor dim.
            22 => look.retain(|attribute, _| *attribute > 2),
            code @ (23..=25 | 27..=29) => drop(look.remove(&(code - 20))),
            30..=FOREGROUND | 90..=97 => drop(look.insert(FOREGROUND, sequence)),
            40..=BACKGROUND | 100..=107 => drop(look.insert(BACKGROUND, sequence)),
            code @ (39 | 49 | 59) => drop(look.remove(&(code - 1))),
            55 => drop(look.remove(&OVERLINE)),
            _ => {}
        }
    }
}

/// What takes a terminal from one look to another.
fn switch(from: &Look, to: &Look) -> Vec<u8> {
    if from == to {
        return Vec::new();
    }
    let end_of_link = if from.contains_key(&LINK) { NO_LINK } else { b"" };
    let parts = [b"\x1b[m", end_of_link].into_iter().chain(to.values().map(Vec::as_slice));
    parts.flatten().copied().collect()
}

/// At least two cells each way, as a wide character needs, and never more than a screen can show.
fn emulated_size((rows, columns): Size) -> (NonZeroU16, NonZeroU16) {
    let bounded = |count: u16| NonZeroU16::MIN.saturating_add(count.clamp(2, 2000) - 1);
    (bounded(rows), bounded(columns))
}
