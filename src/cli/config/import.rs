//! `config import`.

use std::{
    error::Error,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use super::new_file::write_new;
use crate::{
    cli::{output::print, script_jail::ScriptJail},
    config::{self, import::Tool},
    host::{Host, project::Project},
    policy::expand::expand,
    sys::read::{paths_in, read_text},
    text::{escaped, say},
};

/// Prints each variable that the NUL-separated scripts on stdin set, as pairs of its name and one item.
const EVALUATE: &str = r#"
    _PROJECT_DIR=$1
    mapfile -d '' _files
    for _text in "${_files[@]}"; do bash -n <<<"$_text" || exit; done
    _before=" $(compgen -v | tr '\n' ' ') "
    for _text in "${_files[@]}"; do source <(printf %s "$_text") >/dev/null; done
    for _name in $(compgen -v); do
        [[ $_name == [A-Z]* && $_name != BASH* && $_name != PIPESTATUS && $_before != *" $_name "* ]] || continue
        _items=$_name[@]
        for _item in "${!_items}"; do printf '%s\0%s\0' "$_name" "$_item"; done
    done
"#;

#[derive(clap::Args)]
pub struct Import {
    /// A sandbox.conf, Agentfile, config.yaml or .srt-settings.json [default: your sandbox.conf]
    file: Option<PathBuf>,
    /// Whose format it is [default: by the file's name]
    #[arg(long, value_name = "TOOL")]
    from: Option<Tool>,
    /// Save the result as your config.toml, which must not exist, instead of printing it
    #[arg(long)]
    save: bool,
}

impl Import {
    pub fn run(&self, host: &Host) -> Result<(), Box<dyn Error>> {
        let file = self.file.clone().unwrap_or_else(|| config::user_dir(host).join("sandbox.conf"));
        let tool = self.from.or_else(|| Tool::by_name(file.file_name()?.to_str()?));
        let tool = tool.ok_or_else(|| {
            format!("cannot tell the format of {}; name it with --from", escaped(&file))
        })?;
        let read = |file: &Path| {
            read_text(file).map_err(|error| format!("cannot read {}: {error}", escaped(file)))
        };
        let invalid = |error: &dyn Error| format!("{}: {error}", escaped(&file));
        let text = read(&file)?;
        let text = text.trim_start_matches('\u{feff}');
        let settings = match tool {
            Tool::AgentSandbox => evaluate(host, text, "").map_err(|error| invalid(&error))?,
            Tool::SandboxRuntime => serde_json::from_str(text).map_err(|error| invalid(&error))?,
            Tool::Agentbox | Tool::Sandbox => {
                serde_saphyr::from_str(text).map_err(|error| invalid(&error))?
            }
        };
        let exists = |path: &str| expand(path, &host.variables).is_ok_and(|path| path.exists());
        let mut conversion = tool.convert(&settings, &exists);
        match tool {
            Tool::SandboxRuntime => conversion
                .left
                .push("reading everything by default: grant what you need with files.read".into()),
            Tool::AgentSandbox => {
                let mut parts: Vec<_> = paths_in(&file.with_file_name("conf.d")).collect();
                parts.retain(|part| part.extension().is_some_and(|extension| extension == "conf"));
                parts.sort();
                conversion.left.extend(parts.iter().map(|part| {
                    format!(
                        "{}: carried over for the current project only; import again in each other",
                        escaped(part)
                    )
                }));
                if let Some(project) = Project::find(host, None).ok().filter(|_| !parts.is_empty())
                {
                    let text = parts
                        .iter()
                        .map(|part| read(part))
                        .collect::<Result<Vec<_>, _>>()?
                        .join("\0");
                    let project = project.path.to_string_lossy();
                    let own = tool.convert(&evaluate(host, &text, &project)?, &exists);
                    conversion.config["projects"] =
                        json!({ project.replace('$', "$$"): own.config });
                    conversion.left.extend(own.left);
                }
            }
            Tool::Agentbox | Tool::Sandbox => {}
        }
        let left: String =
            conversion.left.iter().map(|line| format!("\n{}", escaped(line))).collect();
        let heading = if left.is_empty() {
            String::new()
        } else {
            format!("# Not carried over, or not exactly:{}\n", left.replace('\n', "\n#   "))
        };
        let result = format!("{heading}version = 1\n\n{}", toml::to_string(&conversion.config)?);
        let own = config::user_file(host);
        if self.save && own.symlink_metadata().is_ok() {
            let remedy = "leave --save out, and copy what you need into it";
            return Err(format!("{} exists already; {remedy}", escaped(&own)).into());
        } else if self.save {
            write_new(&own, &result)?
        } else {
            print(&result)?
        }
        if !left.is_empty() {
            say(format_args!("not carried over, or not exactly:{left}"));
        }
        Ok(())
    }
}

/// The file is a program, so it runs in a jail.
fn evaluate(host: &Host, text: &str, project: &str) -> std::io::Result<Value> {
    let options = &["--network", "none", "--timeout", "60s"];
    let output = ScriptJail {
        options,
        script: EVALUATE,
        arguments: &[project],
        input: &text.replace("\r\n", "\n"),
    }
    .run(host)?;
    let (mut words, mut settings) = (output.split('\0'), Map::new());
    while let Some((name, item)) = words.next().zip(words.next()) {
        settings
            .entry(name)
            .or_insert(json!([]))
            .as_array_mut()
            .into_iter()
            .for_each(|items| items.push(item.into()));
    }
    // The mode first, as a blocklist of `*` takes back what it allows.
    let mode = settings.shift_remove_entry("NETWORK_FILTER_MODE");
    Ok(Value::Object(mode.into_iter().chain(settings).collect()))
}
