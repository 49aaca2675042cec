//! The manual's key list is the key table.

use crate::ui::keys::SECTIONS;
use crate::ui::views::VIEWS;

#[test]
fn the_manual_lists_every_key() {
    let mut expected = String::from("| Keys | Do |\n|---|---|\n");
    for section in SECTIONS {
        expected += &format!("| **{}** | |\n", section.title);
        for binding in section.bindings {
            expected += &format!("| `{}` | {} |\n", binding.names(VIEWS).join("` `"), binding.help);
        }
    }
    let manual = include_str!("../../../docs/screen.md");
    assert!(manual.contains(&format!("\n{expected}\n")), "docs/screen.md should hold:\n{expected}");
}
