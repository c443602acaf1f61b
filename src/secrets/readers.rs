//! Recognises a secret's command that only reads files, such as `grep KEY ~/app/.env | cut -d= -f2`.
//! Such files are data, so they may lie in a project.

include!(concat!(env!("OUT_DIR"), "/readers.rs"));

/// A word of such a command.
#[derive(Debug, PartialEq)]
pub enum Word {
    /// The last operand of a reader.
    Data(String),
    Other(String),
}

/// `None` unless the command is one reader, or a line for `sh -c` that pipes readers into each other.
pub fn classify(program: &str, arguments: &[String]) -> Option<Vec<Word>> {
    let stages = match (program, arguments) {
        ("sh" | "/bin/sh", [option, line]) if option == "-c" => pipeline(line)?,
        _ => vec![[&[program.to_owned()], arguments].concat()],
    };
    let mut words = Vec::new();
    for mut stage in stages {
        stage.first().filter(|program| READERS.contains(&program.as_str()))?;
        // After another option the last word may be that option's value, as in `sed -f SCRIPT`.
        let is_operand =
            |before: &String| !before.starts_with('-') || FLAGS.contains(&before.as_str());
        let is_data = matches!(&stage[..], [.., before, last] if is_operand(before) && !last.starts_with('-'));
        let data = stage.pop_if(|_| is_data);
        words.extend(stage.into_iter().map(Word::Other).chain(data.map(Word::Data)));
    }
    Some(words)
}

/// The words of each stage. `None` if the line does more than pipe simple commands.
fn pipeline(line: &str) -> Option<Vec<Vec<String>>> {
    let (mut stages, mut stage, mut word, mut quote) =
        (Vec::new(), Vec::new(), String::new(), None);
    for character in line.trim().chars().chain(['|']) {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (Some('\''), _) => word.push(character),
            (_, '`' | '(' | '\\') | (None, ';' | '&' | '<' | '>' | '#' | '\n') => return None,
            (None, '\'' | '"') => quote = Some(character),
            (None, ' ' | '\t' | '|') => {
                stage.extend(Some(std::mem::take(&mut word)).filter(|word| !word.is_empty()));
                if character == '|' {
                    stages.push(std::mem::take(&mut stage));
                }
            }
            _ => word.push(character),
        }
    }
    quote.is_none().then_some(stages)
}
