//! Reads which values a modulefile gives to variables, without running it.
//!
//! It follows strings, local variables and the usual ways to join a path, in Lua and in Tcl.
//! Conditions are not judged, so every branch counts.

use std::{
    collections::HashMap,
    ffi::OsStr,
    iter::Peekable,
    path::{Path, PathBuf},
    str::Chars,
};

use super::{
    paths::without_dots,
    script_tokens::{
        Language,
        Token::{self, Name, Sign, Text},
        tokens,
    },
};
use crate::policy::expand::Variables;

const MAX_DEPTH: usize = 16;
const MAX_VALUE: usize = 4096;

/// `None` stands for a value that only running the file would tell.
type Value = Option<String>;

pub struct Module<'a> {
    pub file: &'a Path,
    pub name: &'a str,
    /// Empty if it has none.
    pub version: &'a str,
}

pub struct Setting {
    pub variable: String,
    /// `None` if only running the file would tell.
    pub paths: Option<Vec<PathBuf>>,
}

impl Module<'_> {
    /// `None` if this is no modulefile.
    pub fn settings(&self, script: &str, variables: &Variables) -> Option<Vec<Setting>> {
        let mut reader = Reader { module: self, variables, locals: HashMap::new(), found: vec![] };
        if self.file.extension().is_some_and(|extension| extension == "lua") {
            reader.read_lua(script);
        } else if script.starts_with("#%Module") {
            reader.read_tcl(script);
        } else {
            return None;
        }
        Some(reader.found)
    }

    fn full_name(&self) -> String {
        format!("{}/{}", self.name, self.version).trim_end_matches('/').into()
    }
}

struct Reader<'a> {
    module: &'a Module<'a>,
    variables: &'a Variables,
    locals: HashMap<String, Value>,
    found: Vec<Setting>,
}

fn joined(parts: &[Value], separator: &str) -> Value {
    let parts = parts.iter().map(Option::as_deref).collect::<Option<Vec<_>>>()?;
    Some(parts.join(separator)).filter(|value| value.len() < MAX_VALUE)
}

impl Reader<'_> {
    fn set(&mut self, variable: &str, value: &Value) {
        let paths = value.as_ref().map(|value| {
            let absolute = std::env::split_paths(value).filter(|path| path.is_absolute());
            absolute.map(|path| without_dots(&path)).collect()
        });
        self.found.push(Setting { variable: variable.into(), paths });
    }

    fn local(&self, name: &str) -> Value {
        self.locals.get(name)?.clone()
    }

    fn variable(&self, name: &str) -> Value {
        self.variables.get(OsStr::new(name))?.to_str().map(Into::into)
    }

    fn read_lua(&mut self, script: &str) {
        let all = tokens(script, Language::Lua);
        let mut rest = &all[..];
        while let [first, after @ ..] = rest {
            rest = after;
            match (*first, after) {
                (Name(name), [Sign('='), value @ ..]) if value.first() != Some(&Sign('=')) => {
                    rest = value;
                    let value = self.lua_value(&mut rest, 0);
                    self.locals.insert(name.into(), value);
                }
                (
                    Name("prepend_path" | "append_path" | "setenv" | "pushenv"),
                    [Sign('(' | '{'), Text(variable), Sign(','), value @ ..],
                ) => {
                    rest = value;
                    let value = self.lua_value(&mut rest, 0);
                    self.set(variable, &value);
                }
                _ => {}
            }
        }
    }

    /// Takes one expression off the start of `rest`.
    fn lua_value(&self, rest: &mut &[Token], depth: usize) -> Value {
        let term = self.lua_term(rest, depth).filter(|_| depth < MAX_DEPTH)?;
        match *rest {
            [Sign('.'), Sign('.'), more @ ..] => {
                *rest = more;
                joined(&[Some(term), self.lua_value(rest, depth + 1)], "")
            }
            // A method, a field or an index.
            [Sign(':' | '.' | '['), ..] => None,
            _ => Some(term),
        }
    }

    fn lua_term(&self, rest: &mut &[Token], depth: usize) -> Value {
        let (value, after) = match *rest {
            [Text(text), after @ ..] => (Some((*text).into()), after),
            [
                Name("os"),
                Sign('.'),
                Name("getenv"),
                Sign('('),
                Text(name),
                Sign(')'),
                after @ ..,
            ] => (self.variable(name), after),
            [Name(call), Sign('('), Sign(')'), after @ ..] => (self.lua_fact(call), after),
            [Name("pathJoin"), Sign('('), arguments @ ..] if depth < MAX_DEPTH => {
                *rest = arguments;
                let mut parts = vec![self.lua_value(rest, depth + 1)];
                while let [Sign(','), more @ ..] = *rest {
                    *rest = more;
                    parts.push(self.lua_value(rest, depth + 1));
                }
                (joined(&parts, "/"), rest.strip_prefix(&[Sign(')')])?)
            }
            [Name(_), Sign('('), ..] => return None,
            [Name(name), after @ ..] => (self.local(name), after),
            _ => return None,
        };
        *rest = after;
        value
    }

    fn lua_fact(&self, call: &str) -> Value {
        match call {
            "myModuleName" => Some(self.module.name.into()),
            "myModuleVersion" => Some(self.module.version.into()),
            "myModuleFullName" => Some(self.module.full_name()),
            "myFileName" => self.module.file.to_str().map(Into::into),
            _ => None,
        }
    }

    fn read_tcl(&mut self, script: &str) {
        let file = self.module.file.to_str().map(Into::into);
        self.locals.insert("ModulesCurrentModulefile".into(), file);
        let script = script.replace("\\\n", " ");
        let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
        for command in lines.flat_map(|line| line.split(';')) {
            let words = self.tcl_words(&mut command.chars().peekable(), 0);
            let known = Vec::from_iter(words.iter().map(Option::as_deref));
            // A command may follow a condition on its line.
            for start in 0..words.len() {
                match known[start..] {
                    [Some("set"), Some(name), _, ..] => {
                        self.locals.insert(name.into(), words[start + 2].clone());
                    }
                    [Some("module"), Some("use"), ..] => {
                        words[start + 2..].iter().for_each(|dir| self.set("MODULEPATH", dir));
                    }
                    [Some("prepend-path" | "append-path" | "setenv" | "pushenv"), ..] => {
                        self.set_by_tcl(&words[start + 1..]);
                    }
                    _ => continue,
                }
                break;
            }
        }
    }

    fn set_by_tcl(&mut self, mut words: &[Value]) {
        while let [Some(word), rest @ ..] = words {
            words = match word.as_str() {
                "-d" | "--delim" => rest.get(1..).unwrap_or_default(),
                option if option.starts_with('-') => rest,
                variable => return rest.iter().for_each(|value| self.set(variable, value)),
            };
        }
    }

    /// The words up to the end, or to the `]` that closes this command. Braces only part words.
    fn tcl_words(&self, letters: &mut Peekable<Chars>, depth: usize) -> Vec<Value> {
        let (mut words, mut parts, mut is_quoted) = (Vec::new(), Vec::new(), false);
        while let Some(letter) = letters.next().filter(|&letter| letter != ']' || depth == 0) {
            match letter {
                '"' => is_quoted = !is_quoted,
                ' ' | '\t' | '{' | '}' if !is_quoted => {
                    words.extend((!parts.is_empty()).then(|| joined(&parts, "")));
                    parts.clear();
                }
                '$' => parts.push(self.tcl_variable(letters)),
                '[' if depth < MAX_DEPTH => {
                    parts.push(self.tcl_result(&self.tcl_words(letters, depth + 1)));
                }
                '[' => parts.push(None),
                letter => parts.push(Some(letter.into())),
            }
        }
        words.extend((!parts.is_empty()).then(|| joined(&parts, "")));
        words
    }

    fn tcl_variable(&self, letters: &mut Peekable<Chars>) -> Value {
        if letters.next_if_eq(&'{').is_some() {
            return self.local(&String::from_iter(letters.take_while(|&letter| letter != '}')));
        }
        while letters.next_if_eq(&':').is_some() {}
        let in_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
        let name = String::from_iter(std::iter::from_fn(|| letters.next_if(in_name)));
        if name == "env" && letters.next_if_eq(&'(').is_some() {
            return self.variable(&String::from_iter(letters.take_while(|&letter| letter != ')')));
        }
        self.local(&name)
    }

    fn tcl_result(&self, words: &[Value]) -> Value {
        let known = words.iter().map(Option::as_deref).collect::<Option<Vec<_>>>()?;
        match known[..] {
            ["file", "join", ..] => joined(&words[2..], "/"),
            ["file", "dirname", path] => Path::new(path).parent()?.to_str().map(Into::into),
            ["file", "tail", path] => Path::new(path).file_name()?.to_str().map(Into::into),
            ["file", "normalize", path] => Some(path.into()),
            ["module-info", "name"] => Some(self.module.full_name()),
            ["getenv", name] => self.variable(name),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(file: &str, script: &str) -> Vec<Option<Vec<PathBuf>>> {
        let module = Module { file: file.as_ref(), name: "tool", version: "1.2" };
        let variables = Variables::from([("TOP".into(), "/s".into())]);
        module.settings(script, &variables).unwrap().into_iter().map(|it| it.paths).collect()
    }

    #[test]
    fn each_way_to_write_a_path_gives_that_path() {
        let expected = [Some(vec![PathBuf::from("/s/tool/1.2/bin")])];
        for script in [
            "help([[it's\nsetenv('A', '/no')]]) -- setenv('B', '/no')\nprepend_path('PATH', '/s/tool/1.2/bin')",
            "local root = pathJoin('/s', myModuleName(), myModuleVersion())\nprepend_path{'PATH', root .. '/bin', priority=1}",
            "if a == b then append_path(\"PATH\", pathJoin(os.getenv('TOP'), myModuleFullName(), 'bin')) end",
        ] {
            assert_eq!(paths("/s/modules/tool/1.2.lua", script), expected, "{script}");
        }
        for script in [
            "# setenv A /no\nprepend-path --delim \":\" PATH {/s/tool/1.2/bin}",
            "set v 1.2; set root $::env(TOP)/tool/${v}\nif {1} { append-path PATH \\\n \"$root/bin\" }",
            "set top [file dirname $ModulesCurrentModulefile]/../..\nsetenv A [file join $top [module-info name] bin]",
        ] {
            assert_eq!(
                paths("/s/modules/tool/1.2", &format!("#%Module\n{script}")),
                expected,
                "{script}"
            );
        }
    }

    #[test]
    fn a_piece_of_a_path_is_not_taken_for_the_whole() {
        assert_eq!(paths("/a.lua", "setenv('A', pathJoin('/s', other(), 'bin'))"), [None]);
        assert_eq!(paths("/a.lua", "setenv('A', myFileName():match('(.*)/'))"), [None]);
        assert_eq!(paths("/a", "#%Module\nsetenv A /s/$unknown"), [None]);
    }
}
