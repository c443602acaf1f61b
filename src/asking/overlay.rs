//! Stands between the caller's terminal and the jail's. It rings for a request, picks out our key,
//! and swaps the command's screen for ours and back. It does no I/O itself.

use std::time::{Duration, Instant};

use super::{
    command_screen::CommandScreen,
    keyboard::{Input, Keyboard, PAUSE, PasteMarks},
    screen_copy::Size,
    sequences::{Piece, Splitter},
};
use crate::policy::terminal::Key;

/// The least time between two bells.
const RING_INTERVAL: Duration = Duration::from_secs(10);
/// How long the command may take to finish a sequence or a frame, before our screen opens anyway.
const FINISH_TIME: Duration = Duration::from_millis(500);
/// This byte makes a terminal send its answerback, which is bare text and so looks like keys.
const ENQUIRY: u8 = 0x05;
const ANSWERBACK_TIME: Duration = Duration::from_secs(2);
/// After input that no person typed, our screen takes no key until it has been silent for this long.
const SETTLE_TIME: Duration = Duration::from_millis(300);

enum Phase {
    Closed,
    /// Our key came, as these bytes. It is the command's after all if more input follows at once.
    KeyHeld(Vec<u8>, Instant),
    /// Waiting for the end of what the command is writing.
    Opening(Instant),
    Open {
        /// What was typed, and is not yet taken.
        keys: Vec<u8>,
        /// Whether input is being thrown away.
        is_deaf: bool,
    },
}

pub struct Overlay {
    key: Key,
    is_in_tmux: bool,
    phase: Phase,
    size: Size,
    output: Splitter,
    screen: CommandScreen,
    keyboard: Keyboard,
    paste_marks: PasteMarks,
    /// Whether a request is pending.
    is_armed: bool,
    /// Whether we have made the terminal mark pastes, without which a pasted key is like a pressed one.
    marks_pastes: bool,
    has_ever_marked: bool,
    last_enquiry: Option<Instant>,
    must_ring: bool,
    next_ring: Option<Instant>,
    /// Our own output, which goes after all that [`Self::follow`] has seen.
    to_terminal: Vec<u8>,
}

impl Overlay {
    pub fn new(key: Key, size: Size, is_in_tmux: bool) -> Self {
        Self {
            key,
            is_in_tmux,
            phase: Phase::Closed,
            size: or_usual(size),
            output: Splitter::default(),
            screen: CommandScreen::new(or_usual(size)),
            keyboard: Keyboard::default(),
            paste_marks: PasteMarks::default(),
            is_armed: false,
            marks_pastes: false,
            has_ever_marked: false,
            last_enquiry: None,
            must_ring: false,
            next_ring: None,
            to_terminal: Vec::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open { .. })
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// The command's screen keeps its size until it is back.
    pub fn resize(&mut self, size: Size) {
        self.size = or_usual(size);
        if !self.is_open() {
            self.screen.resize(self.size);
        }
    }

    /// Takes note of the queue: whether any request is pending, and whether one is new.
    pub fn set_pending(&mut self, is_any: bool, has_news: bool) {
        self.is_armed = is_any;
        self.must_ring = is_any && (self.must_ring || has_news);
    }

    /// Sees the command's output, on its way to the terminal.
    pub fn follow(&mut self, output: &[u8], now: Instant) {
        self.output.split(output, |piece| {
            if matches!(piece, Piece::Text(text) if text.contains(&ENQUIRY)) {
                self.last_enquiry = Some(now);
            }
            self.screen.follow(piece);
        });
    }

    /// Takes one read of the terminal, and adds to `to_command` what is the command's.
    pub fn take_input(&mut self, bytes: &[u8], now: Instant, to_command: &mut Vec<u8>) {
        let has_paused = self.keyboard.has_paused(PAUSE, now);
        let input = self.keyboard.read(bytes, now);
        let is_our_key = input == Input::Keys(vec![self.key.byte()]);
        let may_be_reply = self.last_enquiry.is_some_and(|asked| now < asked + ANSWERBACK_TIME);
        let may_be_paste = !self.marks_pastes || self.screen.may_have_unmarked_pastes;
        match (&mut self.phase, input) {
            (Phase::Open { .. } | Phase::Opening(_), Input::Event) => {}
            (Phase::Open { keys, is_deaf: false }, Input::Keys(typed)) if is_typed(&typed) => {
                keys.extend(typed);
            }
            (Phase::Open { keys, is_deaf }, _) => (*keys, *is_deaf) = (Vec::new(), true),
            (Phase::KeyHeld(held, _), Input::Event) => held.extend(bytes),
            (Phase::Closed, _)
                if is_our_key && self.is_armed && has_paused && !may_be_reply && !may_be_paste =>
            {
                self.phase = Phase::KeyHeld(bytes.into(), now);
            }
            (phase, _) => {
                if let Phase::KeyHeld(held, _) = phase {
                    to_command.append(held);
                    *phase = Phase::Closed;
                }
                let are_unwanted = self.has_ever_marked && !self.screen.marks_pastes();
                self.paste_marks.pass_on(bytes, are_unwanted, to_command);
            }
        }
    }

    /// Does what is due. `has_keyboard` is false while the terminal is another program's.
    pub fn tick(&mut self, now: Instant, has_keyboard: bool) {
        if let Phase::KeyHeld(_, since) = self.phase
            && now >= since + PAUSE
        {
            self.phase = Phase::Opening(now);
        }
        let is_at_boundary = self.output.is_at_boundary();
        match &mut self.phase {
            Phase::Opening(since)
                if (is_at_boundary && !self.screen.is_in_frame())
                    || now >= *since + FINISH_TIME =>
            {
                self.to_terminal.extend(self.screen.leave(&self.output));
                self.phase = Phase::Open { keys: Vec::new(), is_deaf: false };
            }
            Phase::Open { is_deaf, .. } => *is_deaf &= !self.keyboard.has_paused(SETTLE_TIME, now),
            _ if is_at_boundary => {
                self.mark_pastes(self.is_armed && has_keyboard);
                if self.must_ring && self.next_ring.is_none_or(|next| now >= next) {
                    self.ring();
                    (self.must_ring, self.next_ring) = (false, Some(now + RING_INTERVAL));
                }
            }
            _ => {}
        }
    }

    /// When [`Self::tick`] next has something to do, unless output or input comes first.
    pub fn next_tick(&self) -> Option<Instant> {
        match self.phase {
            Phase::KeyHeld(_, since) => Some(since + PAUSE),
            Phase::Opening(since) => Some(since + FINISH_TIME),
            Phase::Open { is_deaf, .. } => {
                self.keyboard.last_input.filter(|_| is_deaf).map(|last| last + SETTLE_TIME)
            }
            Phase::Closed => {
                self.next_ring.filter(|_| self.must_ring && self.output.is_at_boundary())
            }
        }
    }

    fn mark_pastes(&mut self, is_wanted: bool) {
        let may_be_off = std::mem::take(&mut self.screen.may_have_unmarked_pastes);
        if is_wanted && (may_be_off || !self.marks_pastes) {
            self.to_terminal.extend(b"\x1b[?2004h");
        } else if !is_wanted && self.marks_pastes {
            self.to_terminal.extend(self.screen.paste_mode());
        }
        self.marks_pastes = is_wanted;
        self.has_ever_marked |= is_wanted;
    }

    /// A terminal shows one of the two notifications, or neither. They hold no word of the jail's.
    fn ring(&mut self) {
        let text = format!("a request is waiting: press {}", self.key);
        let mut notifications =
            format!("\x1b]9;agent-sandbox: {text}\x1b\\\x1b]777;notify;agent-sandbox;{text}\x1b\\");
        if self.is_in_tmux {
            notifications =
                format!("\x1bPtmux;{}\x1b\\", notifications.replace('\x1b', "\x1b\x1b"));
        }
        self.to_terminal.push(0x07);
        self.to_terminal.extend(notifications.bytes());
    }

    /// Whether our screen takes keys now.
    pub fn is_listening(&self) -> bool {
        matches!(self.phase, Phase::Open { is_deaf: false, .. })
    }

    /// What was typed on our screen. `None` while it takes no key.
    pub fn take_keys(&mut self) -> Option<Vec<u8>> {
        match &mut self.phase {
            Phase::Open { keys, is_deaf: false } => Some(std::mem::take(keys)),
            _ => None,
        }
    }

    /// Throws input away until it has paused.
    pub fn ignore_input(&mut self) {
        if self.is_open() {
            self.phase = Phase::Open { keys: Vec::new(), is_deaf: true };
        }
    }

    pub fn draw(&mut self, text: &str) {
        self.to_terminal.extend(text.bytes());
    }

    pub fn close(&mut self) {
        if self.is_open() {
            self.screen.resize(self.size);
            self.to_terminal.extend(self.screen.come_back(&self.output));
            self.marks_pastes = false;
        }
        self.phase = Phase::Closed;
    }

    /// Leaves the terminal as the command alone would have, since another program is to have it.
    pub fn step_aside(&mut self) {
        self.close();
        self.mark_pastes(false);
    }

    pub fn has_output(&self) -> bool {
        !self.to_terminal.is_empty()
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.to_terminal)
    }
}

/// Whether one read could come from fingers: one key, or over a slow link a number and its Enter.
fn is_typed(keys: &[u8]) -> bool {
    let digits = keys.strip_suffix(b"\r").unwrap_or(keys);
    keys.len() == 1 || (digits.len() <= 3 && digits.iter().all(u8::is_ascii_digit))
}

/// A serial line reports no size.
fn or_usual(size: Size) -> Size {
    if size.0 == 0 || size.1 == 0 { (24, 80) } else { size }
}
