//! Collects what a jail prints, as text and within a bound.

const MAX_OUTPUT: usize = 1 << 20;
const MARK: &str = "\n[output truncated]\n";

#[derive(Default)]
pub struct Capture {
    pub text: String,
    pub is_cut: bool,
    /// The start of a character whose end is still to come.
    partial: Vec<u8>,
}

impl Capture {
    /// Takes what was read, which is nothing at the end. Returns what that adds to the text.
    pub fn add(&mut self, bytes: &[u8]) -> &str {
        if self.is_cut {
            return "";
        }
        let before = self.text.len();
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = !bytes.is_empty()
            && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_go_on { tail.len() } else { 0 };
        self.text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);
        if self.text.len() > MAX_OUTPUT {
            self.text.truncate(self.text.floor_char_boundary(MAX_OUTPUT));
            self.text.push_str(MARK);
            self.is_cut = true;
        }
        &self.text[before..]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_text_does_not_depend_on_where_reads_end(text: String, noise: Vec<u8>, size in 1usize..5) {
            let bytes = [text.as_bytes(), &noise].concat();
            let mut capture = Capture::default();
            let pieces: String =
                bytes.chunks(size).chain([&[][..]]).map(|read| capture.add(read).to_owned()).collect();
            prop_assert_eq!(&pieces, &String::from_utf8_lossy(&bytes));
            prop_assert_eq!(pieces, capture.text);
        }
    }
}
