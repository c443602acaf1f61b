//! A profile's `[[agent.option]]`: an option that asks for the agent's own sandbox, which needs
//! namespaces that a jail does not allow.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SandboxOption {
    pub names: Vec<String>,
    /// Without it, the option takes no value.
    pub value: Option<String>,
    /// The value to put in its place, where the jail keeps about the same bounds.
    pub becomes: Option<String>,
    pub say: String,
}

impl SandboxOption {
    /// Looks for the option in `arguments`, and replaces its value. Tells whether it was there.
    pub fn apply(&self, arguments: &mut [OsString]) -> bool {
        let (mut was_found, mut follows_name) = (false, false);
        for word in arguments.iter_mut().take_while(|word| *word != "--") {
            let text = word.to_string_lossy().replace(['"', '\''], "");
            let is_name = self.names.contains(&text);
            let Some(value) = &self.value else {
                was_found |= is_name;
                continue;
            };
            let start = text.strip_suffix(value).filter(|start| match *start {
                "" => follows_name,
                joined => self.names.iter().any(|name| name == joined.trim_end_matches('=')),
            });
            was_found |= start.is_some();
            if let Some((start, new)) = start.zip(self.becomes.as_ref()) {
                *word = format!("{start}{new}").into();
            }
            follows_name = is_name;
        }
        was_found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_the_option_is_replaced_and_no_other_word() {
        let rule = "names = ['-s', '--sandbox']\nvalue = 'a'\nbecomes = 'b'\nsay = ''";
        let option: SandboxOption = toml::from_str(rule).unwrap();
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        let mut given = words("a -s a -sa --sandbox=a --sandbox c -m a -- -s a");
        assert!(option.apply(&mut given));
        assert_eq!(given, words("a -s b -sb --sandbox=b --sandbox c -m a -- -s a"));
        assert!(!option.apply(&mut words("a --sandbox c")));
    }
}
