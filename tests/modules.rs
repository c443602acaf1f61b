//! Each module imports only from its own group in `src/lib.rs`, and from the groups after it.

use std::{fs, path::Path};

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

/// The first name of each path that starts with `crate::`, in braces or not.
fn imports(text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in text.split("crate::").skip(1) {
        let (mut depth, mut starts) = (0, vec![0]);
        for (at, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            if depth == 0 {
                break;
            }
            starts.extend((depth == 1 && "{,".contains(character)).then_some(at + 1));
        }
        names.extend(
            starts.into_iter().filter_map(|at| {
                path[at..].trim_start().split(|c: char| !c.is_alphanumeric()).next()
            }),
        );
    }
    names
}

#[test]
fn no_module_imports_from_a_group_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library = sources(&source.join("lib"));
    let (mut above, mut seen) = (Vec::new(), 0);
    for group in library.split("\n\n") {
        let modules: Vec<_> =
            group.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
        for module in &modules {
            for import in imports(&sources(&source.join(module))) {
                assert!(!above.contains(&import), "{module} imports {import}");
                seen += 1;
            }
        }
        above.extend(modules);
    }
    assert!(above.contains(&"jail") && seen > 100);
}
