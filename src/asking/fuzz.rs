//! The fuzzer's way into what follows a jail's output and the terminal's input.

use std::time::{Duration, Instant};

use super::Overlay;
use crate::policy::terminal::Key;

/// The input is cut at each 0xff. The first byte of a part says what the rest is. Without a request,
/// all input must reach the command, and we must write nothing.
pub fn terminal(bytes: &[u8]) {
    for is_armed in [false, true] {
        let (mut overlay, mut now) = (Overlay::new(Key::default(), (5, 12), false), Instant::now());
        overlay.set_pending(is_armed, is_armed);
        for part in bytes.split(|&byte| byte == 0xff) {
            now += Duration::from_millis(300);
            overlay.tick(now, true);
            match part {
                [b'i', input @ ..] => {
                    let mut passed = Vec::new();
                    overlay.take_input(input, now, &mut passed);
                    assert!(is_armed || passed == input);
                }
                [b's', rows, columns] => overlay.resize(((*rows).into(), (*columns).into())),
                [b'c'] => overlay.close(),
                output if !overlay.is_open() => overlay.follow(output, now),
                _ => {}
            }
        }
        overlay.step_aside();
        assert!(is_armed || overlay.take_output().is_empty());
    }
}
