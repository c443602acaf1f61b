//! The source's imports point one way: down the list in `src/lib.rs`, and never round in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A module's path below the crate.
type Module = Vec<String>;
type Graph = BTreeMap<Module, BTreeSet<Module>>;

fn source_dir() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src"))
}

/// The tokens of each file, without its unit tests.
fn read_files(dir: &Path, module: &[String], files: &mut BTreeMap<Module, Vec<TokenTree>>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let child = [module, &[name.to_owned()]].concat();
        if path.is_dir() {
            read_files(&path, &child, files);
        } else if path.extension().unwrap() == "rs" && !["lib", "main", "tests"].contains(&name) {
            let text = fs::read_to_string(&path).unwrap();
            let code: TokenStream = text.split("\nmod tests {").next().unwrap().parse().unwrap();
            files.insert(if name == "mod" { module.into() } else { child }, Vec::from_iter(code));
        }
    }
}

/// Every path in `tokens`, with the braces of `use` spelled out.
fn find_paths(tokens: &[TokenTree], prefix: &[String], paths: &mut Vec<Module>) {
    let mut path = prefix.to_vec();
    for (index, token) in tokens.iter().enumerate() {
        let is_colon = |back| {
            let token = index.checked_sub(back).map(|index: usize| &tokens[index]);
            matches!(token, Some(TokenTree::Punct(mark)) if mark.as_char() == ':')
        };
        let continues = is_colon(1) && is_colon(2);
        match token {
            TokenTree::Ident(name) => {
                if !continues {
                    path = prefix.to_vec();
                }
                path.push(name.to_string());
                let next = tokens.get(index + 1);
                if !matches!(next, Some(TokenTree::Punct(mark)) if mark.as_char() == ':') {
                    paths.push(path.clone());
                }
            }
            TokenTree::Group(group) => {
                let is_list = continues && group.delimiter() == Delimiter::Brace;
                let inner = Vec::from_iter(group.stream());
                find_paths(&inner, if is_list { &path } else { &[] }, paths);
            }
            _ => {}
        }
    }
}

/// Which files each file imports from.
fn imports() -> Graph {
    let mut files = BTreeMap::new();
    read_files(source_dir(), &[], &mut files);
    let resolve = |from: &Module, path: &Module| {
        let supers = path.iter().take_while(|part| *part == "super").count();
        let mut full = match path[0].as_str() {
            "crate" => path[1..].to_vec(),
            _ => [&from[..from.len().checked_sub(supers)?], &path[supers..]].concat(),
        };
        while !files.contains_key(&full) {
            full.pop()?;
        }
        Some(full).filter(|file| file != from)
    };
    let edges = files.iter().map(|(file, tokens)| {
        let mut paths = Vec::new();
        find_paths(tokens, &[], &mut paths);
        paths.retain(|path| path.len() > 1);
        (file.clone(), paths.iter().filter_map(|path| resolve(file, path)).collect())
    });
    edges.collect()
}

fn reachable<'a>(graph: &'a Graph, from: &Module) -> BTreeSet<&'a Module> {
    let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(&graph[from]));
    while let Some(file) = next.pop() {
        if seen.insert(file) {
            next.extend(&graph[file]);
        }
    }
    seen
}

#[test]
fn a_module_imports_only_from_those_listed_after_it() {
    let library = fs::read_to_string(source_dir().join("lib.rs")).unwrap();
    let groups = Vec::from_iter(library.split("\n\n"));
    let group_of = |module: &Module| {
        let line = format!("mod {};", module[0]);
        groups.iter().position(|group| group.contains(&line)).unwrap()
    };
    let (mut wrong, mut seen) = (Vec::new(), 0);
    for (file, imported) in imports() {
        for other in imported.iter().filter(|other| other[0] != file[0]) {
            seen += 1;
            if group_of(other) <= group_of(&file) {
                wrong.push(format!("{} imports {}", file.join("::"), other.join("::")));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(seen > 500);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let graph = imports();
    let mut wrong = Vec::new();
    for (file, imported) in &graph {
        let back = imported.iter().filter(|other| reachable(&graph, other).contains(file));
        let back = Vec::from_iter(back.map(|other| other.join("::")));
        if !back.is_empty() {
            wrong.push(format!("{} -> {}", file.join("::"), back.join(", ")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn only_sys_uses_nix() {
    let mut files = BTreeMap::new();
    read_files(source_dir(), &[], &mut files);
    let users = files.iter().filter(|(_, tokens)| {
        let mut paths = Vec::new();
        find_paths(tokens, &[], &mut paths);
        paths.iter().any(|path| path.len() > 1 && path[0] == "nix")
    });
    assert_eq!(BTreeSet::from_iter(users.map(|(file, _)| file[0].as_str())), ["sys"].into());
}
