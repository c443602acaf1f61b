//! Maven's `settings.xml`, cut down to what says where packages come from.

use roxmltree::{Document, Node};

/// The others hold logins, proxies, or a path that a jail lacks.
const KEPT_SECTIONS: [&str; 5] =
    ["mirrors", "profiles", "activeProfiles", "pluginGroups", "offline"];
/// A profile's properties have any name, and are where builds keep their tokens.
const DROPPED_ELEMENT: &str = "properties";
const MAX_DEPTH: usize = 16;

/// `None` if the text is not XML. Comments and attributes are left out, but not the logins in URLs.
pub fn public_part(text: &str) -> Option<String> {
    let document = Document::parse(text).ok()?;
    let sections = document.root_element().children();
    let mut kept = String::from("<settings>\n");
    for section in sections.filter(|node| KEPT_SECTIONS.contains(&node.tag_name().name())) {
        write_element(section, 0, &mut kept);
    }
    Some(kept + "</settings>\n")
}

fn write_element(element: Node, depth: usize, out: &mut String) {
    let name = element.tag_name().name();
    if name == DROPPED_ELEMENT || depth > MAX_DEPTH {
        return;
    }
    *out += &format!("<{name}>");
    for child in element.children() {
        if child.is_element() {
            write_element(child, depth + 1, out);
        } else if let Some(text) = child.text().filter(|_| child.is_text()) {
            *out += &text.trim().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        }
    }
    *out += &format!("</{name}>\n");
}
