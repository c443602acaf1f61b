//! The three-way merge of a text file.

use similar::TextMerge;

/// Either the merged text, or why there is none.
pub fn merge(base: &[u8], project: &[u8], draft: &[u8]) -> Result<Vec<u8>, String> {
    if [base, project, draft].iter().any(|text| text.contains(&0)) {
        return Err("both changed it, and it is not text".into());
    }
    // Each byte becomes one character, so that text in any encoding stays as it is.
    let [base, project, draft] = [base, project, draft]
        .map(|text| String::from_iter(text.iter().map(|&byte| char::from(byte))));
    let merge = TextMerge::from_lines(base.as_str(), project.as_str(), draft.as_str());
    if let Some(conflict) = merge.conflicts().next() {
        return Err(format!("both changed it at line {}", conflict.ours_range().start + 1));
    }
    Ok(merge.to_string().chars().map(|character| character as u8).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_survives_and_overlaps_are_placed() {
        let merged = merge(b"a\r\n\xff\nb\nc", b"A\r\n\xff\nb\nc", b"a\r\n\xff\nb\n\xc3\xa9");
        assert_eq!(merged.unwrap(), b"A\r\n\xff\nb\n\xc3\xa9");
        assert!(merge(b"a\nb\n", b"a\nc\n", b"a\nd\n").unwrap_err().ends_with("line 2"));
        assert!(merge(b"\0\n1\n2\n", b"\0\nx\n2\n", b"\0\n1\n2\n3\n").is_err());
    }
}
